"""What a family declares about the layout of its texts."""

from dataclasses import dataclass
from typing import final


@final
@dataclass(frozen=True, kw_only=True)
class TextStructure:
    """How a family's texts are laid out, as its `text_structure()` says.

    Prompts, worlds and checks read this, and it must be true of the family's law. The defaults
    describe plain text of any length.
    """

    delimiter: int | None = None
    """The id of the token that stands between examples."""
    every: int | None = None
    """The number of tokens in an example. If there is none, the delimiter falls by chance."""
    reserved: bool = False
    """Whether the delimiter is the last id, and is never a token within an example."""
    resets: bool = False
    """Whether the delimiter carries no evidence, and makes every task forget what came before."""
    max_length: int | None = None
    """The most tokens in a text."""
    shown_steps: tuple[int, ...] | None = None
    """In a chain of thought that hides some steps, the indices of the others."""

    @property
    def by_chance(self) -> bool:
        """Whether the delimiter can fall at any position."""
        return self.delimiter is not None and self.every is None
