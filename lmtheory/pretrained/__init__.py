"""The ambiguity of a real prompt, under a pretrained language model.

A task is a header text, and q(text | task) is the model's probability of the text after it. Only
`Model` needs the extra `pretrained`, and torch is not imported until one is made.
"""

from .._evaluation.teaching import Lesson
from ._model import Model
from ._reading import Answers, Reading, choose_demonstrations, read
from ._spec import Spec

__all__ = ["Answers", "Lesson", "Model", "Reading", "Spec", "choose_demonstrations", "read"]
