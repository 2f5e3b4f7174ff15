"""Training on text: a language's fresh documents, or a corpus."""

import functools
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._arguments.limits import WORKING_ELEMENTS, check_size, count, require
from ..._arguments.tables import on_device
from ..._execution.compiling import compiled
from ..._language.core import next_log_probs
from ..._language.language import Language
from ..._language.masks import Where, counted, require_counted
from ..._predictors.predictor import Predictor, predictions, relative_entropy
from ..._reader.bayes import core_of
from ..._text.labelled import require_same_tokens
from ..._text.tokens import PAD, as_corpus, pad_to
from .._models.forward import checked_ids, last_stream, read_out
from .._models.layers import Matmul
from .._models.model import AbstractModel
from .causality import require_causal
from .data import Data, Measure, in_batches, in_halves, same_vocabulary
from .optimizer import widened

_DOCUMENTS = 512


class _Rows(NamedTuple):
    """Row t of the model's output on `tokens` is held against row t of `targets`."""

    tokens: Int[Array, "*batch length"]
    targets: Int[Array, "*batch length+1"] | Float[Array, "*batch length+1 vocab"]
    """The next token or its whole law. A row that does not count is padding, or all zeros."""
    weight: Float[Array, " *batch"] | None = None
    """With a mask, the real rows for each that counts. A gradient then has its usual size."""

    def totals(self, model: Any, matmul: Matmul | None) -> tuple[Array, Array]:
        if isinstance(model, AbstractModel):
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
        if self.weight is not None:
            laws = laws * self.weight[:, None, None].astype(laws.dtype)
        # A token that both the target and the model rule out would give 0 * -inf.
        return -jnp.sum(laws * jnp.where(laws == 0, 0.0, log_probs)), laws.sum()

    def stream_size(self, model: Any) -> int:
        return self.tokens.size * model.width if isinstance(model, AbstractModel) else 0


class _Mask(NamedTuple):
    counts: Bool[Array, "document length+1"]
    weight: Float[Array, ""]


class Texts(Data):
    def __init__(
        self,
        source: Any,
        model: Any,
        reference: Any,
        length: int | None,
        batch_size: int,
        targets: str,
        where: Where,
    ) -> None:
        if hasattr(model, "max_points"):
            raise TypeError(
                "A model of points is trained on a prior of lt.regression or lt.classification, "
                "which draws its own prompts, and not on text or a sample."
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
        if reference is not None:
            require(reference, Language, "reference")
        self._where, self._mask = where, None
        if isinstance(source, Language):
            self._source = same_vocabulary(source, size)
        elif self.exact:
            raise ValueError("targets='exact' needs a Language: a corpus has no next-token law.")
        else:
            corpus = pad_to(as_corpus(source, size)[:, :rows], rows)
            self._source = on_device(corpus)
            self._mask = np.asarray(require_counted(where, corpus, reference))
            self._on_device = self._weighed(np.asarray(corpus), self._mask)
        self.identity = self._source, self.length, self.batch_size, self.exact, self.at_once

    def block(self, key: PRNGKeyArray) -> _Rows:
        source, shape = self._source, (self.block_size, self.batch_size)
        if not isinstance(source, Language):
            return _from_corpus(source, self._on_device, key, shape)
        documents = source.sample(key, max(self.at_once, self.batch_size), self.length + 1).tokens
        mask = None
        if self._where is not None:
            ids = np.asarray(documents)
            mask = self._weighed(ids, np.asarray(counted(self._where, ids, source)))
        return _batches(documents, _bayes(source, documents) if self.exact else None, mask, shape)

    def evaluation(self, reference: Any, key: PRNGKeyArray) -> Measure:
        (own, counts), size, bayes = self._fixed(self._source, key), self._vocab_size, None
        name = repr(self._where) if isinstance(self._where, str) else "a function"
        # A function cannot be saved, so a checkpoint knows `where` by the tokens that it chose.
        checksum = zlib.crc32(np.packbits(counts if self._mask is None else self._mask).data)
        self.selection = f"{name} (checksum {checksum:08x})"
        if reference is None and isinstance(self._source, Language):
            reference = self._source
        if reference is not None:
            fresh, chosen = self._fixed(same_vocabulary(reference, size), key)
            bayes = fresh, chosen, np.asarray(_bayes(reference, fresh))[:, :-1][chosen]

        def rows(model: Any, documents: np.ndarray) -> np.ndarray:
            return np.asarray(predictions(model, documents[:, :-1], size))

        def measure(model: Any) -> dict[str, float]:
            if not isinstance(model, AbstractModel):
                require_causal(model, own[:, :-1], size)
            log_q = rows(model, own)
            record = {"loss": -float(log_q[*np.nonzero(counts), own[counts]].mean())}
            if bayes is not None:
                fresh, chosen, log_p = bayes
                log_q = log_q if np.array_equal(fresh, own) else rows(model, fresh)
                record["kl"] = float(relative_entropy(log_p, log_q[chosen]).mean())
            return record

        return measure

    def _fixed(self, source: Language | Array, key: PRNGKeyArray) -> tuple[np.ndarray, np.ndarray]:
        """The documents of the records, and their mask. A corpus's are evenly spaced through it."""
        if isinstance(source, Language):
            documents = np.asarray(source.sample(key, self.at_once, self.length + 1).tokens)
            return documents, np.asarray(require_counted(self._where, documents, source))
        assert self._mask is not None
        used = np.flatnonzero(self._mask.any(axis=1))
        used = used[:: -(-len(used) // self.at_once)]
        return np.asarray(source)[used], self._mask[used]

    def _weighed(self, documents: np.ndarray, mask: np.ndarray) -> "_Mask | None":
        if self._where is None:
            return None
        weight = np.array((documents != PAD).sum() / max(mask.sum(), 1), np.float32)
        return _Mask(on_device(mask), on_device(weight))


def _vocab_size(model: Any) -> int:
    if isinstance(model, AbstractModel):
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
def _batches(
    documents: Array, log_laws: Array | None, mask: _Mask | None, shape: tuple[int, int]
) -> _Rows:
    rows = _masked(documents, mask)
    if log_laws is not None:
        laws = jnp.where(rows.targets[..., None] == PAD, 0.0, jnp.exp(log_laws[:, :-1]))
        rows = rows._replace(targets=laws)
    return in_batches(rows, shape)


@compiled
def _from_corpus(
    corpus: Array, mask: _Mask | None, key: PRNGKeyArray, shape: tuple[int, int]
) -> _Rows:
    if len(corpus) <= shape[1]:
        chosen = jnp.broadcast_to(jnp.arange(len(corpus)), (shape[0], len(corpus)))
    else:
        chosen = random.randint(key, shape, 0, len(corpus), jnp.int32)
    return _masked(corpus[chosen], mask and mask._replace(counts=mask.counts[chosen]))


def _masked(documents: Array, mask: _Mask | None) -> _Rows:
    if mask is None:
        return _Rows(documents[..., :-1], documents)
    weight = jnp.broadcast_to(mask.weight, documents.shape[:-1])
    return _Rows(documents[..., :-1], jnp.where(mask.counts, documents, PAD), weight)
