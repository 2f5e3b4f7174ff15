"""Transformers: the paper's architecture, built by hand or trained against the exact answer."""

from ._boltzmann import boltzmann
from ._contextual import ContextualMapping
from ._editing import Edited, ablated, edited
from ._export import to_tokenizer, to_transformers
from ._inspecting import HeadScores, head_contributions, head_scores, logit_lens
from ._interpolate import interpolate
from ._layers import Attention, Block, FeedForward
from ._memorize import MemorizationError, memorize
from ._paper_scales import PaperMapping, paper_mapping
from ._patching import patch
from ._probe import Probe, probe
from ._separation import Direction, Separation, Tokenwise, separating_direction, separation
from ._steering import Steering, steer
from ._train import train
from ._training import Training, TrainingDiverged
from ._transformer import Transformer

__all__ = [
    "Attention",
    "Block",
    "ContextualMapping",
    "Direction",
    "Edited",
    "FeedForward",
    "HeadScores",
    "MemorizationError",
    "PaperMapping",
    "Probe",
    "Separation",
    "Steering",
    "Tokenwise",
    "Training",
    "TrainingDiverged",
    "Transformer",
    "ablated",
    "boltzmann",
    "edited",
    "head_contributions",
    "head_scores",
    "interpolate",
    "logit_lens",
    "memorize",
    "paper_mapping",
    "patch",
    "probe",
    "separating_direction",
    "separation",
    "steer",
    "to_tokenizer",
    "to_transformers",
    "train",
]
