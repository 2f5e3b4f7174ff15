"""Built-in languages. Each depends only on its arguments."""

from ._arithmetic import arithmetic, arithmetic_world
from ._bayes_net import bayes_net
from ._einstein import einstein
from ._ginc import ginc, ginc_prompts
from ._grammars import dyck, layered_grammar, random_hierarchy
from ._markov_pool import markov_pool
from ._markov_readers import markov_readers
from ._mess3 import mess3
from ._parity import parity
from ._permutations import permutation_world, permutations
from ._processes import even, golden_mean, rrxor, zero_one_random
from ._recall import recall
from ._regbench import regbench, regbench_scores
from ._tom_quantum import tom_quantum

__all__ = [
    "arithmetic",
    "arithmetic_world",
    "bayes_net",
    "dyck",
    "einstein",
    "even",
    "ginc",
    "ginc_prompts",
    "golden_mean",
    "layered_grammar",
    "markov_pool",
    "markov_readers",
    "mess3",
    "parity",
    "permutation_world",
    "permutations",
    "random_hierarchy",
    "recall",
    "regbench",
    "regbench_scores",
    "rrxor",
    "tom_quantum",
    "zero_one_random",
]
