"""A causal language model, as a law of texts after headers."""

import os
from collections.abc import Sequence
from typing import Literal, TypeAlias, final

import numpy as np
from jaxtyping import Float

from .._numerics.limits import choice
from .._text.names import quote
from . import _loading

DEFAULT = "HuggingFaceTB/SmolLM2-360M"

Pieces: TypeAlias = tuple[str, ...]
"""A text in parts that are tokenised apart, so that no token spans two of them."""

Scores: TypeAlias = list[Float[np.ndarray, "token header"]]
"""The log-probability of each token of each piece."""

_LONGEST_TOKEN = 256
"""In characters. A text that is too long even so is refused without being tokenised."""


class TooLong(ValueError):
    """A header and a text do not fit in the model's context."""


@final
class Model:
    """q(text | header) under a Hugging Face model.

    The model reads its end-of-text token, the header and the text, each tokenised apart. No code of
    the model's repository is run.

    Args:
        name: A name on the Hub, or a local folder.
        dtype: What to compute in, whatever the checkpoint is stored in.
        device: A torch device. By default it is a GPU if torch has one.

    Attributes:
        context: The most tokens that the model can read, or None if it states no limit.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT,
        *,
        dtype: Literal["float32", "float64", "bfloat16", "float16"] = "float32",
        device: str | None = None,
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
        if _forward.looks_ahead(self.network):
            raise ValueError(f"{quote(self.name)} is not causal: it reads later tokens too.")
        starts = self.tokenizer.eos_token_id, self.tokenizer.bos_token_id
        if starts == (None, None):
            raise ValueError(f"The tokenizer of {quote(self.name)} has no end-of-text token.")
        self._start: int = next(token for token in starts if token is not None)
        config = network.config.get_text_config()
        limits = (getattr(config, x, None) for x in ("max_position_embeddings", "max_seq_len"))
        self.context: int | None = next((x for x in limits if x is not None and x > 0), None)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.network.dtype}, {self.network.device})"

    def log_probs(
        self, headers: Sequence[str], texts: Sequence[str]
    ) -> Float[np.ndarray, "text header"]:
        """log q(text | header) for every pair. An empty text has log-probability 0.

        Each header is run once, and the texts follow its cache in batches.
        """
        for name, strings in (("headers", headers), ("texts", texts)):
            if isinstance(strings, str) or not all(isinstance(x, str) for x in strings):
                raise TypeError(f"{name} must be a list of strings.")
        scores = self._scores(headers, [(text,) for text in texts])
        return np.array([x.sum(axis=0) for (x,) in scores]).reshape(len(texts), len(headers))

    def _scores(self, headers: Sequence[str], texts: Sequence[Pieces]) -> list[Scores]:
        from . import _forward

        contexts = [(self._start, *self._encode(header)) for header in headers]
        encoded = {piece: self._encode(piece) for text in texts for piece in dict.fromkeys(text)}
        joined = [tuple(token for piece in text for token in encoded[piece]) for text in texts]
        if contexts and texts:
            self._require_room(
                max(map(len, contexts)), *max(zip(map(len, joined), texts, strict=True))
            )
        tables = {ids: np.zeros((len(ids), len(headers))) for ids in joined}
        distinct = [ids for ids in tables if ids]
        for context in dict.fromkeys(contexts):
            columns = [i for i, other in enumerate(contexts) if other == context]
            found = _forward.token_log_probs(self.network, context, distinct)
            for ids, log_probs in zip(distinct, found, strict=True):
                if np.isnan(log_probs).any():
                    raise FloatingPointError(f"The model gave NaN in {self.network.dtype}.")
                tables[ids][:, columns] = log_probs[:, None]
        return [
            np.split(
                tables[ids], np.cumsum([len(encoded[piece]) for piece in text[:-1]], dtype=int)
            )
            for ids, text in zip(joined, texts, strict=True)
        ]

    def _encode(self, text: str) -> list[int]:
        if self.context is not None and len(text) > _LONGEST_TOKEN * self.context:
            raise TooLong(
                f"{quote(text)} has {len(text):,} characters, far more than the model's context of "
                f"{self.context:,} tokens."
            )
        ids = self.tokenizer(text, add_special_tokens=False, truncation=False, verbose=False)
        ids, size = ids["input_ids"], self.network.get_input_embeddings().weight.shape[0]
        if (text.strip() and not ids) or max(ids, default=0) >= size:
            raise ValueError(
                f"The tokenizer of {quote(self.name)} does not fit its model: it turns "
                f"{quote(text)} into the ids {ids[:8]}. Are its files missing?"
            )
        return ids

    def _require_room(self, header: int, length: int, text: Pieces) -> None:
        if self.context is not None and header + length > self.context:
            raise TooLong(
                f"The longest header and {quote(''.join(text))} take {header + length:,} tokens, "
                f"and the model's context is {self.context:,}. Nothing is cut: shorten them."
            )
