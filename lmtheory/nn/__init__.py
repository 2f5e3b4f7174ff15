"""Transformers: the paper's architecture, built by hand or trained against the exact answer."""

from ._boltzmann import boltzmann
from ._contextual import ContextualMapping
from ._interpolate import interpolate
from ._layers import Attention, Block, FeedForward
from ._memorize import MemorizationError, memorize
from ._paper_scales import PaperMapping, paper_mapping
from ._probe import Probe, probe
from ._separation import Direction, Separation, Tokenwise, separating_direction, separation
from ._train import train
from ._training import Training, TrainingDiverged
from ._transformer import Transformer

__all__ = [
    "Attention",
    "Block",
    "ContextualMapping",
    "Direction",
    "FeedForward",
    "MemorizationError",
    "PaperMapping",
    "Probe",
    "Separation",
    "Tokenwise",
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
