"""One function for each experiment. Each returns a table, as a dict of NumPy columns."""

from ._in_context import einstein_demonstrations, ginc_accuracy

__all__ = ["einstein_demonstrations", "ginc_accuracy"]
