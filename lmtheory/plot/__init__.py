"""Figures of the library's tables. Matplotlib is imported when one is drawn."""

from ._curves import curves

__all__ = ["curves"]
