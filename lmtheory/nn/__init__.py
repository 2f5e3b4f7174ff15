"""Models to hold against the exact answer: trained, or built by hand as the paper does."""

from ._construction.contextual import ContextualMapping
from ._construction.interpolate import interpolate
from ._construction.memorize import MemorizationError, memorize
from ._construction.paper_scales import paper_mapping
from ._construction.separation import separating_direction, separation
from ._inspection.editing import ablated, edited
from ._inspection.inspecting import head_contributions, head_scores, logit_lens
from ._inspection.patching import patch
from ._inspection.probe import probe
from ._inspection.steering import steer
from ._models.boltzmann import boltzmann
from ._models.export import to_tokenizer, to_transformers
from ._models.layers import FeedForward
from ._models.recurrent import Recurrent
from ._models.transformer import Transformer
from ._training.result import Training, TrainingDiverged
from ._training.train import train

__all__ = [
    "ContextualMapping",
    "FeedForward",
    "MemorizationError",
    "Recurrent",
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
