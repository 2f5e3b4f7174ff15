"""What a model is trained on, and what it is measured on as it goes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._arguments.limits import WORKING_ELEMENTS, check_size, choice, count, require
from ..._execution.compiling import compiled
from ..._language.core import next_log_probs
from ..._language.language import Language
from ..._predictors.predictor import predictions, relative_entropy
from ..._reader.bayes import core_of
from ..._text.tokens import PAD, as_corpus, pad_to
from .._models.layers import Matmul
from .._models.transformer import Transformer
from .causality import require_causal
from .optimizer import widened

_SPLIT = 2**16
"""The size of the residual stream from which halving a batch is worth its longer compilation."""
_DOCUMENTS = 512
"""Drawn at once, for training and for the records alike, so that both run one program."""


class Examples(Protocol):
    """Batches of any kind, as a pytree of arrays with the same leading axes."""

    @property
    def targets(self) -> Array:
        """`[*batch, row, ...]`, with one row for each term of the loss."""
        ...

    def totals(self, model: Any, matmul: Matmul | None) -> tuple[Array, Array]:
        """One batch's summed loss, and how many rows count. `matmul` is a CPU's faster one."""
        ...

    def stream_size(self, model: Any) -> int:
        """The numbers in one batch's residual stream, or 0 if the model is not ours."""
        ...


class Batches(NamedTuple):
    """Row t of the model's output on `tokens` is held against row t of `targets`."""

    tokens: Int[Array, "*batch length"]
    targets: Int[Array, "*batch length+1"] | Float[Array, "*batch length+1 vocab"]
    """The next token or its whole law. A row that does not count is padding, or all zeros."""

    def totals(self, model: Any, matmul: Matmul | None) -> tuple[Array, Array]:
        if isinstance(model, Transformer):
            last = in_halves(
                lambda x, op: model._last(x, matmul=op),
                self.tokens,
                self.stream_size(model),
                matmul,
            )
            log_probs = model._read_out(last)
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


def in_halves(
    forward: Callable[[Any, Matmul], Array], inputs: Array, size: int, matmul: Matmul | None
) -> Array:
    """On a CPU, XLA runs two halves side by side, which fills the waits between small kernels."""
    if matmul is None:
        return forward(inputs, jnp.matmul)
    halves = jnp.array_split(inputs, 2 if size >= _SPLIT else 1)
    return jnp.concatenate([forward(half, matmul) for half in halves if len(half)])


@final
class Data(eqx.Module):
    """A language or a corpus, as a function from the number of a block to its batches."""

    source: Language | Int[Array, "document length+1"]
    length: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    exact: bool = eqx.field(static=True)
    documents: int = eqx.field(static=True)
    vocab_size: int = eqx.field(static=True)

    def __init__(
        self, source: Any, vocab_size: int, length: int, batch_size: int, targets: str
    ) -> None:
        self.length, self.batch_size = length, count(batch_size, "batch_size", 1)
        self.vocab_size = vocab_size
        self.exact = choice(targets, "targets", "sampled", "exact") == "exact"
        check_size(
            (self.batch_size, length + 1, vocab_size),
            "A batch",
            "Lower the length or the batch size.",
        )
        fit = 4 * WORKING_ELEMENTS // ((length + 1) * vocab_size)
        self.documents = min(max(fit, 1), _DOCUMENTS)
        if isinstance(source, Language):
            self.source = same_vocabulary(source, vocab_size)
            return
        if self.exact:
            raise ValueError("targets='exact' needs a Language: a corpus has no next-token law.")
        documents = as_corpus(source, vocab_size)[:, : length + 1]
        self.source = jnp.asarray(pad_to(documents, length + 1))

    @property
    def identity(self) -> Any:
        """What decides the batches."""
        return self.source, self.length, self.batch_size, self.exact, self.documents

    @property
    def block_size(self) -> int:
        """How many batches are drawn at once. Sampling is a loop, and cheaper in bulk."""
        return max(self.documents // self.batch_size, 1)

    def evaluation(self, reference: Any) -> "Evaluation":
        return Evaluation(self, reference, self.vocab_size)

    def block(self, key: PRNGKeyArray, number: int) -> Batches:
        """The batches of `block_size` steps, on the device."""
        key, shape = random.fold_in(key, number), (self.block_size, self.batch_size)
        if not isinstance(self.source, Language):
            return _from_corpus(self.source, key, shape)
        num = max(self.documents, self.batch_size)
        documents = self.source.sample(key, num, self.length + 1).tokens
        log_laws = _bayes(self.source, documents) if self.exact else None
        return _batches(documents, log_laws, shape)


def _bayes(language: Language, documents: Any) -> Float[Array, "document length+1 vocab"]:
    return next_log_probs(core_of(language), documents)[0][:, :-1]


@compiled
def _batches(documents: Array, log_laws: Array | None, shape: tuple[int, int]) -> Batches:
    targets = documents
    if log_laws is not None:
        targets = jnp.where(documents[..., None] == PAD, 0.0, jnp.exp(log_laws))
    parts = documents[:, :-1], targets
    return Batches(*(x[: math.prod(shape)].reshape(*shape, *x.shape[1:]) for x in parts))


@compiled
def _from_corpus(corpus: Array, key: PRNGKeyArray, shape: tuple[int, int]) -> Batches:
    if len(corpus) <= shape[1]:
        documents = jnp.broadcast_to(corpus, (shape[0], *corpus.shape))
    else:
        documents = corpus[random.randint(key, shape, 0, len(corpus), jnp.int32)]
    return Batches(documents[..., :-1], documents)


class Evaluation:
    """Fixed documents, the same for every run, on which each record is taken."""

    def __init__(self, data: Data, reference: Language | None, vocab_size: int) -> None:
        self._size, self._length = data.documents, data.length
        self._vocab_size, self._documents = vocab_size, self._draw(data.source)
        if reference is None and isinstance(data.source, Language):
            reference = data.source
        self._reference = None
        if reference is not None:
            require(reference, Language, "reference")
            fresh = self._draw(same_vocabulary(reference, vocab_size))
            self._reference = fresh, np.asarray(_bayes(reference, fresh))

    def __call__(self, model: Any) -> dict[str, float]:
        def rows(documents: np.ndarray) -> np.ndarray:
            log_probs = np.asarray(predictions(model, documents[:, :-1], self._vocab_size))
            return log_probs[documents != PAD]

        # At every record, since a layer that starts at zero shows nothing at first.
        if not isinstance(model, Transformer):
            require_causal(model, self._documents[:, :-1], self._vocab_size)
        log_q, following = rows(self._documents), self._documents[self._documents != PAD]
        record = {"loss": -float(log_q[np.arange(len(log_q)), following].mean())}
        if self._reference is not None:
            fresh, log_p = self._reference
            log_q = log_q if np.array_equal(fresh, self._documents) else rows(fresh)
            record["kl"] = float(relative_entropy(log_p[fresh != PAD], log_q).mean())
        return record

    def _draw(self, source: Language | Array) -> Int[np.ndarray, "document length+1"]:
        if not isinstance(source, Language):
            documents = np.asarray(source)
            documents = documents[documents[:, 0] != PAD]
            return documents[:: -(-len(documents) // self._size)]
        key = random.fold_in(random.key(0), 2**32 - 1)  # No block has this number.
        return np.asarray(source.sample(key, self._size, self._length + 1).tokens)


def same_vocabulary(language: Language, vocab_size: int) -> Language:
    if language.vocab_size != vocab_size:
        raise ValueError(
            f"The language has {language.vocab_size} tokens, counting any delimiter, and the "
            f"model has {vocab_size}. Build the model with vocab_size=language.vocab_size."
        )
    return language
