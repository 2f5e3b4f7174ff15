"""Built-in languages. Each function returns a `Language` that depends only on its arguments."""

from ._einstein import einstein
from ._ginc import ginc, ginc_prompts
from ._markov_pool import markov_pool
from ._mess3 import mess3

__all__ = ["einstein", "ginc", "ginc_prompts", "markov_pool", "mess3"]
