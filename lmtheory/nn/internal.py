"""What the layers above may use beside the public names. None of it is promised to users."""

from ._causality import cut_points, require_unmoved
from ._contextual import all_sequences
from ._data import in_halves
from ._layers import Hook, Matmul, unhooked
from ._optimizer import widened
from ._separation import greatest_norm, least_gap
from ._sites import Edits, Recorder, by_length
from ._sites import checked as checked_edits

__all__ = [
    "Edits",
    "Hook",
    "Matmul",
    "Recorder",
    "all_sequences",
    "by_length",
    "checked_edits",
    "cut_points",
    "greatest_norm",
    "in_halves",
    "least_gap",
    "require_unmoved",
    "unhooked",
    "widened",
]
