"""Converts what older releases stored to today's formats. No other package knows an older format."""
