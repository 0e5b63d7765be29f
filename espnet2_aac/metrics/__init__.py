"""Metrics, their confidence intervals, reports, and the DCASE submission."""
