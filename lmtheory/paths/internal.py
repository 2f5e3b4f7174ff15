"""What the layers above may use beside the public names. None of it is promised to users."""

from . import _layout as layout
from ._arrays import all_paths, as_paths
from ._evidence_shift import check_comparable, shifts
from ._shift import mismatch_on
from ._world import step_tables

__all__ = [
    "all_paths",
    "as_paths",
    "check_comparable",
    "layout",
    "mismatch_on",
    "shifts",
    "step_tables",
]
