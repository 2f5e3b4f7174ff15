"""Figures of the library's tables. Matplotlib is imported when one is drawn."""

from ._curves import curves
from ._simplex import simplex

__all__ = ["curves", "simplex"]
