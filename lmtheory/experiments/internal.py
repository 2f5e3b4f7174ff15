"""What the layers above may use beside the public names. None of it is promised to users."""

from ._bounds import verdict_table

__all__ = ["verdict_table"]
