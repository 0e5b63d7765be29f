"""Gives `hub_readme` under its former path."""

from espnet2_aac.reports.results import hub_readme

__all__ = ["hub_readme"]
