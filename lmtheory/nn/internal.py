"""What the layers above may use beside the public names. None of it is promised to users."""

from ._contextual import all_sequences
from ._separation import greatest_norm, least_gap

__all__ = ["all_sequences", "greatest_norm", "least_gap"]
