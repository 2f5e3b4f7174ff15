"""Chain of thought: exact posteriors over paths of atomic tasks (Section 7 of Jiao et al., 2026).

A path gives one task to each of L reasoning steps. A prompt's evidence about it is a table
`[steps, task]` of log-likelihoods, which a prior turns into a `PathPosterior`.
"""

from ._codes import separated_codebook
from ._enumerated import Enumerated
from ._evidence_shift import evidence_shift
from ._listed import Codebook, Stationary
from ._markov import Markov
from ._mixture import Mixture
from ._posterior import PathPosterior
from ._prior import AbstractPrior
from ._product import Product
from ._separation import feasible, hamming, min_distance, separation
from ._shift import compositional_shift, prior_mismatch
from ._world import World, step_log_likelihoods

__all__ = [
    "AbstractPrior",
    "Codebook",
    "Enumerated",
    "Markov",
    "Mixture",
    "PathPosterior",
    "Product",
    "Stationary",
    "World",
    "compositional_shift",
    "evidence_shift",
    "feasible",
    "hamming",
    "min_distance",
    "prior_mismatch",
    "separated_codebook",
    "separation",
    "step_log_likelihoods",
]
