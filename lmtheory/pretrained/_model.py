"""A causal language model, as a law of texts after headers."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple, final

import numpy as np
from jaxtyping import Float

from .._numerics.limits import choice
from .._text.names import quote
from . import _chat, _loading, _positions
from ._predictor import ModelPredictor
from ._tokens import Ids, Pieces, Speller, Spelling, TooLong

DEFAULT = "HuggingFaceTB/SmolLM2-360M"


class Scores(NamedTuple):
    """One text under each header."""

    ids: list[list[Ids]]
    """By header and piece. A header can change how the piece after it is spelt."""
    log_probs: list[list[Float[np.ndarray, " token"]]]

    @property
    def totals(self) -> Float[np.ndarray, "piece header"]:
        return np.array([[piece.sum() for piece in pieces] for pieces in self.log_probs]).T


@final
class Model:
    """A causal language model from Hugging Face, which scores texts after headers.

    The model reads its start token, the header and the text. They are tokenised apart, in ids that
    decode to exactly what was given. No code of the model's repository is run.

    Args:
        name: A name on the Hub, or a local folder.
        dtype: What to compute in, whatever the checkpoint is stored in.
        device: A torch device. By default it is a GPU if torch has one.
        start: The token to read first, as text or an id, or "" for none. By default it is the one
            that the tokenizer opens texts with, or else its end-of-text token. It is left out
            before a header that opens with it, or with the special token of a chat template.

    Attributes:
        context: The most tokens that the model can read, or None if it states no limit.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT,
        *,
        dtype: Literal["float32", "float64", "bfloat16", "float16"] = "float32",
        device: str | None = None,
        start: str | int | None = None,
    ) -> None:
        choice(dtype, "dtype", "float32", "float64", "bfloat16", "float16")
        _loading.require_extra()
        import torch

        from . import _forward

        if device is None:
            apple = torch.backends.mps.is_available() and dtype != "float64"
            device = "cuda" if torch.cuda.is_available() else "mps" if apple else "cpu"
        try:
            torch.zeros(1, device=device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(
                f"torch cannot use the device {device!r}: {str(error).splitlines()[0]}"
            ) from None
        self.name = os.fspath(name)
        network, self.tokenizer = _loading.load(name, getattr(torch, dtype))
        self.network = network.to(device).eval()
        try:
            looks_ahead = _forward.looks_ahead(self.network)
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise ValueError(
                f"{quote(self.name)} cannot run in {dtype} on {device}: {cause}"
            ) from error
        if looks_ahead:
            raise ValueError(f"{quote(self.name)} is not causal: it reads later tokens too.")
        self.context: int | None = _positions.context(network.config)
        size = network.get_input_embeddings().weight.shape[0]
        self._speller = Speller(self.tokenizer, self.name, size, self.context)
        self._speller.choose_start(start)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.network.dtype}, {self.network.device})"

    def log_probs(
        self, headers: Sequence[str], texts: Sequence[str]
    ) -> Float[np.ndarray, "text header"]:
        """log q(text | header) for every pair. An empty text has log-probability 0.

        Each header is run once, and the texts follow its cache in batches.

        Args:
            headers: What the model reads first.
            texts: What is scored after each.

        Returns:
            `[text, header]`.
        """
        for name, strings in (("headers", headers), ("texts", texts)):
            if isinstance(strings, str) or not all(isinstance(x, str) for x in strings):
                raise TypeError(f"{name} must be a list of strings.")
        if note := trailing_space("header", headers, texts):
            warnings.warn(note, stacklevel=2)
        scores = self._scores(headers, [(text,) for text in texts])
        return np.array([x.totals for x in scores]).reshape(len(texts), len(headers))

    def as_predictor(self, vocabulary: Sequence[str], *, prefix: str = "") -> ModelPredictor:
        """This model as a predictor of a language's tokens, to hold against its Bayes reader.

        Args:
            vocabulary: One text for each of the language's tokens, in order, such as
                `[" a", " b"]`. Each must be one token of the model.
            prefix: Text that the model reads before every sequence.

        Returns:
            A `Predictor` whose laws are the model's, renormalised over those tokens.

        Example:
            ```py
            predictor = lt.pretrained.Model("distilbert/distilgpt2").as_predictor([" a", " b"])
            language = lt.zoo.markov_pool(8, 2)
            lt.kl(language, predictor, language.sample(jax.random.key(0), 4, 32).tokens).mean()
            ```
        """
        return ModelPredictor(self.network, self._speller, self.context, vocabulary, prefix)

    def _scores(
        self,
        headers: Sequence[str],
        texts: Sequence[Pieces],
        *,
        chat: bool = False,
        answers: bool = False,
    ) -> list[Scores]:
        """Every text under every header. With `answers`, only each one's last piece is scored."""
        from . import _forward

        layouts = self._layouts(headers, texts, chat, answers)
        wanted: dict[Ids, dict[Ids, None]] = {}
        for (_, text), (ids, spans) in layouts.items():
            self._require_room(len(ids), text)
            if rest := ids[spans[0].start :]:
                wanted.setdefault(ids[: spans[0].start], {})[rest] = None
        if () in wanted:
            raise ValueError(
                "With no start token and an empty header, nothing comes before a text's first "
                "token, so it has no probability. Give a header or a start token."
            )
        found = {}
        for context, rests in wanted.items():
            log_probs = _forward.token_log_probs(self.network, context, list(rests))
            for rest, values in zip(rests, log_probs, strict=True):
                found[context, rest] = np.concatenate([np.zeros(len(context)), values])

        def pieces(ids: Ids, spans: list[slice]) -> list[np.ndarray]:
            values = found.get((ids[: spans[0].start], ids[spans[0].start :]), np.zeros(0))
            return [values[span] for span in spans]

        rows = [[layouts[header, text] for header in headers] for text in texts]
        return [
            Scores([[x.ids[span] for span in x.spans] for x in row], [pieces(*x) for x in row])
            for row in rows
        ]

    def _layouts(
        self, headers: Sequence[str], texts: Sequence[Pieces], chat: bool, answers: bool
    ) -> dict[tuple[str, Pieces], Spelling]:
        speller = self._speller
        context = functools.cache(speller.header)
        opening, within = functools.cache(speller.opening), functools.cache(speller.within)

        def lay_out(header: str, text: Pieces) -> Spelling:
            if chat:
                return _chat.lay_out(speller, header, text, ends=not answers)
            (ids, opens), spans = context(header), []
            for piece in text:
                own = opening(piece) if opens else within(piece)
                spans.append(slice(len(ids), len(ids) + len(own)))
                ids, opens = ids + own, opens and not piece
            return Spelling(ids, spans)

        layouts = {(header, text): lay_out(header, text) for header in headers for text in texts}
        return {
            key: Spelling(x.ids, x.spans[-1:] if answers else x.spans) for key, x in layouts.items()
        }

    def _require_room(self, length: int, text: Pieces) -> None:
        if self.context is not None and length > self.context:
            raise TooLong(
                f"A header and {quote(''.join(text))} take {length:,} tokens, and the model's "
                f"context is {self.context:,}. Nothing is cut: shorten them."
            )


def trailing_space(what: str, before: Sequence[str], after: Sequence[str]) -> str | None:
    """A warning if a space is cut off from the word that follows it."""
    spaced = next((text for text in before if text.endswith(" ")), None)
    if spaced is None or not any(text[:1].isalpha() for text in after):
        return None
    return (
        f"The {what} {quote(spaced[-40:])} has a trailing space. Tokenizers join a space to the "
        "word after it, so that word will look very unlikely. Move the space to its start."
    )
