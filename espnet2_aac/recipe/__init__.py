"""Implements the steps of `aac.sh`. Each step finds out whether it has work left, and does that work."""
