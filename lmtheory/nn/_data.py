"""What a model is trained on, and what it is measured on as it goes."""

from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._inference.language import Language
from .._inference.predictor import predictions, relative_entropy
from .._numerics.limits import WORKING_ELEMENTS, check_size, choice, count, require
from .._text.tokens import PAD, as_corpus, pad_to

_EVALUATION_DOCUMENTS = 512
_MOST_BATCHES = 32


class Batches(NamedTuple):
    """Row t of the model's output on `tokens` is held against row t of `targets`."""

    tokens: Int[Array, "*batch length"]
    targets: Int[Array, "*batch length+1"] | Float[Array, "*batch length+1 vocab"]
    """The next token or its whole law. A row that does not count is padding, or all zeros."""


@final
class Data(eqx.Module):
    """A language or a corpus, as a function from the number of a step to its batch."""

    source: Language | Int[Array, "document length+1"]
    length: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    exact: bool = eqx.field(static=True)

    def __init__(
        self, source: Any, vocab_size: int, length: int, batch_size: int, targets: str
    ) -> None:
        self.length, self.batch_size = length, count(batch_size, "batch_size", 1)
        self.exact = choice(targets, "targets", "sampled", "exact") == "exact"
        check_size((self.batch_size, length + 1, vocab_size), "A batch", "Lower batch_size.")
        if isinstance(source, Language):
            self.source = same_vocabulary(source, vocab_size)
            return
        if self.exact:
            raise ValueError("targets='exact' needs a Language: a corpus has no next-token law.")
        documents = as_corpus(source, vocab_size)[:, : length + 1]
        self.source = jnp.asarray(pad_to(documents, length + 1))

    @property
    def block_size(self) -> int:
        """How many batches are drawn at once. Sampling is a loop, and cheaper in bulk."""
        row = self.source.vocab_size if isinstance(self.source, Language) else 1
        fit = WORKING_ELEMENTS // (self.batch_size * (self.length + 1) * row)
        return min(max(fit, 1), _MOST_BATCHES)

    def block(self, key: PRNGKeyArray, first: Int[Array, ""]) -> Batches:
        """The batches of `block_size` steps. Each depends on the key and its step alone."""
        steps = first + jnp.arange(self.block_size, dtype=jnp.int32)
        documents = jax.vmap(lambda step: self._documents(random.fold_in(key, step)))(steps)
        tokens = documents[..., :-1]
        if self.exact and isinstance(self.source, Language):
            laws = jnp.exp(self.source.next_log_probs(tokens))
            return Batches(tokens, jnp.where(documents[..., None] == PAD, 0.0, laws))
        return Batches(tokens, documents)

    def _documents(self, key: PRNGKeyArray) -> Int[Array, "batch length+1"]:
        if isinstance(self.source, Language):
            return self.source.sample(key, self.batch_size, self.length + 1).tokens
        if len(self.source) <= self.batch_size:
            return self.source
        return self.source[random.randint(key, (self.batch_size,), 0, len(self.source), jnp.int32)]


class Evaluation:
    """Fixed documents, the same for every run, on which each record is taken."""

    def __init__(self, data: Data, reference: Language | None, vocab_size: int) -> None:
        fit = 4 * WORKING_ELEMENTS // ((data.length + 1) * vocab_size)
        self._size, self._length = min(max(fit, 1), _EVALUATION_DOCUMENTS), data.length
        self._vocab_size, self._documents = vocab_size, self._draw(data.source)
        if reference is None and isinstance(data.source, Language):
            reference = data.source
        self._reference = None
        if reference is not None:
            require(reference, Language, "reference")
            fresh = self._draw(same_vocabulary(reference, vocab_size))
            self._reference = fresh, np.asarray(reference.next_log_probs(fresh[:, :-1]))

    def __call__(self, model: Any) -> dict[str, float]:
        def rows(documents: np.ndarray) -> np.ndarray:
            log_probs = np.asarray(predictions(model, documents[:, :-1], self._vocab_size))
            return log_probs[documents != PAD]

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
        key = random.fold_in(random.key(0), 2**32 - 1)  # No training step has this number.
        return np.asarray(source.sample(key, self._size, self._length + 1).tokens)


def same_vocabulary(language: Language, vocab_size: int) -> Language:
    if language.vocab_size != vocab_size:
        raise ValueError(
            f"The language has {language.vocab_size} tokens, counting any delimiter, and the "
            f"model has {vocab_size}. Build the model with vocab_size=language.vocab_size."
        )
    return language
