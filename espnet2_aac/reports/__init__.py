"""Presents results to people: tables, comparisons of runs, plots, the HTML report and the DCASE submission."""
