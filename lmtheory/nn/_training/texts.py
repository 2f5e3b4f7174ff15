"""Training on text: a language's fresh documents, or a corpus."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._arguments.limits import WORKING_ELEMENTS, check_size, count, require
from ..._arguments.tables import on_device
from ..._execution.compiling import compiled
from ..._language.core import next_log_probs
from ..._language.language import Language
from ..._predictors.predictor import Predictor, predictions, relative_entropy
from ..._reader.bayes import core_of
from ..._text.labelled import require_same_tokens
from ..._text.tokens import PAD, as_corpus, pad_to
from .._models.forward import checked_ids, last_stream, read_out
from .._models.layers import Matmul
from .._models.transformer import Transformer
from .causality import require_causal
from .data import Data, Measure, in_batches, in_halves, same_vocabulary
from .optimizer import widened

_DOCUMENTS = 512


class _Rows(NamedTuple):
    """Row t of the model's output on `tokens` is held against row t of `targets`."""

    tokens: Int[Array, "*batch length"]
    targets: Int[Array, "*batch length+1"] | Float[Array, "*batch length+1 vocab"]
    """The next token or its whole law. A row that does not count is padding, or all zeros."""

    def totals(self, model: Any, matmul: Matmul | None) -> tuple[Array, Array]:
        if isinstance(model, Transformer):
            size = self.stream_size(model)
            last = in_halves(functools.partial(last_stream, model), self.tokens, size, matmul)
            log_probs = read_out(model, last)
        else:  # The tokens are valid, and padded rows have no weight, so any can stand for padding.
            log_probs = model.next_log_probs(jnp.maximum(self.tokens, 0))
        log_probs = widened(log_probs)  # In bfloat16, a law would not sum to 1 nor 257 rows to 257.
        if self.targets.ndim == log_probs.ndim:
            laws = self.targets.astype(log_probs.dtype)
        else:
            laws = jax.nn.one_hot(self.targets, log_probs.shape[-1], dtype=log_probs.dtype)
        return -jnp.sum(laws * jnp.where(laws == 0, 0.0, log_probs)), laws.sum()

    def stream_size(self, model: Any) -> int:
        return self.tokens.size * model.width if isinstance(model, Transformer) else 0


class Texts(Data):
    def __init__(
        self,
        source: Any,
        model: Any,
        reference: Any,
        length: int | None,
        batch_size: int,
        targets: str,
    ) -> None:
        if hasattr(model, "max_points"):
            raise TypeError(
                "A regression model is trained on a prior of lt.regression, not on text."
            )
        self._vocab_size = size = _vocab_size(model)
        if isinstance(source, Predictor) and not isinstance(source, Language):
            raise TypeError(
                f"train draws its text from a Language or a corpus, and a {type(source).__name__} "
                "is a predictor, which cannot be sampled. Pass the language that it reads, or its "
                "texts."
            )
        require_same_tokens(source, reference, "the language", "the reference")
        for each in (source, reference):
            require_same_tokens(each, model, "the language", "the model")
        rows = _length(model, source, length, size) + 1
        fit = max(4 * WORKING_ELEMENTS // (rows * size), 1)
        super().__init__(rows - 1, batch_size, targets, min(fit, _DOCUMENTS))
        check_size((self.batch_size, rows, size), "A batch", "Lower the length or the batch size.")
        if isinstance(source, Language):
            self._source = same_vocabulary(source, size)
        elif self.exact:
            raise ValueError("targets='exact' needs a Language: a corpus has no next-token law.")
        else:
            self._source = on_device(pad_to(as_corpus(source, size)[:, :rows], rows))
        self.identity = self._source, self.length, self.batch_size, self.exact, self.at_once

    def block(self, key: PRNGKeyArray) -> _Rows:
        source, shape = self._source, (self.block_size, self.batch_size)
        if not isinstance(source, Language):
            return _from_corpus(source, key, shape)
        documents = source.sample(key, max(self.at_once, self.batch_size), self.length + 1).tokens
        return _batches(documents, _bayes(source, documents) if self.exact else None, shape)

    def evaluation(self, reference: Any, key: PRNGKeyArray) -> Measure:
        own, size, bayes = self._fixed(self._source, key), self._vocab_size, None
        if reference is None and isinstance(self._source, Language):
            reference = self._source
        if reference is not None:
            require(reference, Language, "reference")
            fresh = self._fixed(same_vocabulary(reference, size), key)
            bayes = fresh, np.asarray(_bayes(reference, fresh))[:, :-1][fresh != PAD]

        def rows(model: Any, documents: np.ndarray) -> np.ndarray:
            return np.asarray(predictions(model, documents[:, :-1], size))[documents != PAD]

        def measure(model: Any) -> dict[str, float]:
            if not isinstance(model, Transformer):
                require_causal(model, own[:, :-1], size)
            log_q = rows(model, own)
            record = {"loss": -float(log_q[np.arange(len(log_q)), own[own != PAD]].mean())}
            if bayes is not None:
                fresh, log_p = bayes
                log_q = log_q if np.array_equal(fresh, own) else rows(model, fresh)
                record["kl"] = float(relative_entropy(log_p, log_q).mean())
            return record

        return measure

    def _fixed(self, source: Language | Array, key: PRNGKeyArray) -> Int[np.ndarray, "text row"]:
        """The documents of the records. Those of a corpus are evenly spaced through it."""
        if isinstance(source, Language):
            return np.asarray(source.sample(key, self.at_once, self.length + 1).tokens)
        documents = np.asarray(source)
        documents = documents[documents[:, 0] != PAD]
        return documents[:: -(-len(documents) // self.at_once)]


def _vocab_size(model: Any) -> int:
    if isinstance(model, Transformer):
        checked_ids(model, ())  # It refuses a stack of models.
        return model.vocab_size
    return predictions(model, np.zeros((1, 0), np.int32), None).shape[-1]


def _length(model: Any, source: Any, length: int | None, vocab_size: int) -> int:
    most = getattr(model, "max_length", None)
    if length is None and not isinstance(source, Language):
        length = as_corpus(source, vocab_size).shape[1] - 1
    if length is None and most is None:
        raise ValueError("This model has no max_length, so pass length=.")
    length = count(most if length is None else length, "length")
    if most is not None and length > most:
        raise ValueError(
            f"The model would read {length} tokens, and its max_length is {most}. Pass a lower "
            "length, or build a model with a larger max_length."
        )
    return length


def _bayes(language: Language, documents: Any) -> Float[Array, "document length+2 vocab"]:
    return next_log_probs(core_of(language), documents)[0]


@compiled
def _batches(documents: Array, log_laws: Array | None, shape: tuple[int, int]) -> _Rows:
    targets = documents
    if log_laws is not None:
        targets = jnp.where(documents[..., None] == PAD, 0.0, jnp.exp(log_laws[:, :-1]))
    return in_batches(_Rows(documents[:, :-1], targets), shape)


@compiled
def _from_corpus(corpus: Array, key: PRNGKeyArray, shape: tuple[int, int]) -> _Rows:
    if len(corpus) <= shape[1]:
        documents = jnp.broadcast_to(corpus, (shape[0], *corpus.shape))
    else:
        documents = corpus[random.randint(key, shape, 0, len(corpus), jnp.int32)]
    return _Rows(documents[..., :-1], documents)
