"""Reads audio files, mixes them down, resamples them and cuts them into windows."""
