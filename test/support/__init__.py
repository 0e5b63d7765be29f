"""Small models, servers and oracles that several tests share."""
