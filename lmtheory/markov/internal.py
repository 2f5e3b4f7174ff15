"""What the layers above may use beside the public names. None of it is promised to users."""

from ._all_windows import Martingale, martingale

__all__ = ["Martingale", "martingale"]
