"""The ambiguity of a real prompt, under a pretrained language model.

A task is a header text, and q(text | task) is the model's probability of the text after it. Only
`Model` needs the extra `pretrained`, and torch is not imported until one is made.
"""

from ._choosing import choose_demonstrations
from ._files import load_demonstrations
from ._model import Model
from ._reading import contributions, read
from ._spec import Spec

__all__ = [
    "Model",
    "Spec",
    "choose_demonstrations",
    "contributions",
    "load_demonstrations",
    "read",
]
