"""Makes the paper's ChatGPT mix-ups: pairs of clips, their joint captions, and their mixed audio."""
