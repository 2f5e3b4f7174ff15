"""Transformers: the paper's architecture, built by hand or trained against the exact answer."""

from ._boltzmann import boltzmann
from ._contextual import ContextualMapping
from ._interpolate import interpolate
from ._layers import FeedForward
from ._memorize import MemorizationError, memorize
from ._paper_scales import paper_mapping
from ._probe import probe
from ._separation import separating_direction, separation
from ._train import train
from ._training import Training, TrainingDiverged
from ._transformer import Transformer

__all__ = [
    "ContextualMapping",
    "FeedForward",
    "MemorizationError",
    "Training",
    "TrainingDiverged",
    "Transformer",
    "boltzmann",
    "interpolate",
    "memorize",
    "paper_mapping",
    "probe",
    "separating_direction",
    "separation",
    "train",
]
