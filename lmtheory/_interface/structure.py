"""What a family declares about the layout of its texts."""

from dataclasses import dataclass
from typing import Any, final


@final
@dataclass(frozen=True, kw_only=True)
class TextStructure:
    """How a family's texts are laid out, as its `text_structure()` says.

    Prompts, worlds and checks read this, and it must be true of the family's law. The defaults
    describe plain text of any length.
    """

    delimiter: int | None = None
    """The id of the token that stands between examples."""
    kinds: int = 1
    """How many delimiters there are. Their ids count up from `delimiter`, and they act alike."""
    every: int | None = None
    """The number of tokens in an example. If there is none, the delimiter falls by chance. With no
    delimiter, each example follows straight after the last."""
    reserved: bool = False
    """Whether the delimiters are the last ids, and are never tokens within an example."""
    resets: bool = False
    """Whether the delimiter carries no evidence, and makes every task forget what came before."""
    max_length: int | None = None
    """The most tokens in a text."""
    shown_steps: tuple[int, ...] | None = None
    """In a chain of thought that hides some steps, the indices of the others."""
    lengths: tuple[int, ...] | None = None
    """The tokens in an example's query, and then in each step, of which the last is the answer.
    They add up to `every`. By default the last token is the answer, and all others are the query.
    It is empty if the tasks disagree."""

    @property
    def by_chance(self) -> bool:
        """Whether the delimiter can fall at any position."""
        return self.delimiter is not None and self.every is None

    @property
    def adjoins(self) -> bool:
        """Whether the text is examples with nothing between them."""
        return self.delimiter is None and self.every is not None

    def is_delimiter(self, tokens: Any) -> Any:
        """Which of these ids, in a NumPy or JAX array, are delimiters.

        Args:
            tokens: Ids of any shape.

        Returns:
            Booleans of the same shape.
        """
        first, kinds = (0, 0) if self.delimiter is None else (self.delimiter, self.kinds)
        return (tokens >= first) & (tokens < first + kinds)
