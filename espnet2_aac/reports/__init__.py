"""`espnet2-aac compare`: stored scores of many runs in one table."""
