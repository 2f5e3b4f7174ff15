"""What the layers above may use beside the public names. None of it is promised to users."""

from ._construction.contextual import all_sequences
from ._construction.separation import greatest_norm, least_gap
from ._models.layers import Hook, Matmul, unhooked
from ._models.sites import Edits, Recorder, by_length
from ._models.sites import checked as checked_edits
from ._training.causality import cut_points, require_unmoved
from ._training.data import in_halves
from ._training.optimizer import widened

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
