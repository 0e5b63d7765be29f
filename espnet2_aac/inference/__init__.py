"""Runs a trained model on audio: captions, subtitles, scores of given captions, and search by text."""
