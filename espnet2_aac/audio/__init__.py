"""Reads audio from files and arrays, mixes it down to mono, resamples it and cuts it into windows."""
