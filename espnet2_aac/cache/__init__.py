"""Decides whether a stored result is current, and makes a stale one once."""
