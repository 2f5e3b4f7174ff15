"""The ambiguity of a real prompt, under a pretrained language model.

A task is a header text, and q(text | task) is the model's probability of the text after it. Only
`Model` needs the extra `pretrained`, and torch is not imported until one is made.
"""

from .._searches.teaching import Lesson
from ._choosing import choose_demonstrations
from ._files import load_demonstrations
from ._model import Model
from ._predictor import ModelPredictor
from ._reading import Answers, Reading, contributions, read
from ._setting import Contributions
from ._spec import Spec

__all__ = [
    "Answers",
    "Contributions",
    "Lesson",
    "Model",
    "ModelPredictor",
    "Reading",
    "Spec",
    "choose_demonstrations",
    "contributions",
    "load_demonstrations",
    "read",
]
