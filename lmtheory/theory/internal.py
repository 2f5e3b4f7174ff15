"""What the layers above may use beside the public names. None of it is promised to users."""

from ._verify import chosen, verdicts

__all__ = ["chosen", "verdicts"]
