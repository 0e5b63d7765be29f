"""ChatGPT mix-up augmentation: pairs of clips, their joint captions, and their mixed audio."""
