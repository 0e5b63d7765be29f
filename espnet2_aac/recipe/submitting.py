"""Re-exports what has moved to `publishing.py`."""

from espnet2_aac.recipe.publishing import submit

__all__ = ["submit"]
