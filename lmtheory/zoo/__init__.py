"""Built-in languages. Each depends only on its arguments."""

from ._arithmetic import arithmetic, arithmetic_world
from ._einstein import einstein
from ._ginc import ginc, ginc_prompts
from ._markov_pool import markov_pool
from ._mess3 import mess3

__all__ = [
    "arithmetic",
    "arithmetic_world",
    "einstein",
    "ginc",
    "ginc_prompts",
    "markov_pool",
    "mess3",
]
