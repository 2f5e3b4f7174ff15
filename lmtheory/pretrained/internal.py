"""What the command line uses, beyond the public names."""

from ._reading import counts_outputs, read_in_parts
from ._wording import written

__all__ = ["counts_outputs", "read_in_parts", "written"]
