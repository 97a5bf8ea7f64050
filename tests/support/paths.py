"""Locations in the checkout, so that no test depends on its own depth in the tree."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
