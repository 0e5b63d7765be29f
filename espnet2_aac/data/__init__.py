"""Reads and writes tables, Kaldi data directories, arks and our versioned JSON files."""
