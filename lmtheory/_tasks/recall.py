"""Associative recall, in which every text has its own dictionary."""

from typing import NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, count
from .._interface.structure import TextStructure
from .._numerics.logspace import float_dtype
from ..extend import saved_as
from .built_in import AbstractBuiltInTasks

_NONE = -1


class _Seen(NamedTuple):
    values: Int[Array, " key"]
    """The token that has followed each key, if any."""
    key: Int[Array, ""]
    """The key that awaits its value, if any."""


@saved_as("recall", settings=["keys", "values"])
@final
class RecallTasks(AbstractBuiltInTasks):
    """Pairs of a uniform key and its value, which is drawn uniformly once in each text."""

    sums_out = "dictionary"

    keys: int = eqx.field(static=True)
    values: int = eqx.field(static=True)

    def __init__(self, keys: int, values: int) -> None:
        self.keys, self.values = count(keys, "keys", 1), count(values, "values", 1)
        check_size((self.vocab_size,), "The vocabulary", "Use fewer keys and values.", 2**22)

    @property
    def num_tasks(self) -> int:
        return 1

    @property
    def vocab_size(self) -> int:
        return self.keys + self.values

    def text_structure(self) -> TextStructure:
        return TextStructure(every=2, lengths=(1, 1))

    def initial_state(self) -> _Seen:
        return _Seen(jnp.full(self.keys, _NONE, jnp.int32), jnp.int32(_NONE))

    def next_log_probs(self, state: _Seen) -> Float[Array, "task vocab"]:
        return self._log_probs(state, jnp.arange(self.vocab_size, dtype=jnp.int32))[None]

    def token_log_probs(self, state: _Seen, token: Int[Array, ""]) -> Float[Array, " task"]:
        return self._log_probs(state, jnp.int32(token))[None]

    def advance(self, state: _Seen, token: Int[Array, ""]) -> _Seen:
        # A token that cannot come here is read as the nearest one that can.
        token, asked = jnp.int32(token), state.key != _NONE
        value = jnp.where(asked, jnp.maximum(token, self.keys), state.values[state.key])
        key = jnp.where(asked, _NONE, jnp.minimum(token, self.keys - 1))
        return _Seen(state.values.at[state.key].set(value), key)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> tuple:
        return random.key_data(key), jnp.int32(_NONE)

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: tuple
    ) -> tuple[Int[Array, ""], tuple]:
        # The text's own random key stands for its whole dictionary.
        secret, asked = carry
        entry = random.fold_in(random.wrap_key_data(secret, impl=random.key_impl(key)), asked)
        value = random.randint(entry, (), self.keys, self.vocab_size, jnp.int32)
        token = jnp.where(asked == _NONE, random.randint(key, (), 0, self.keys, jnp.int32), value)
        return token, (secret, jnp.where(asked == _NONE, token, _NONE))

    def _log_probs(self, state: _Seen, tokens: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
        asked, value = state.key != _NONE, state.values[state.key]
        known = asked & (value != _NONE)
        allowed = jnp.where(known, tokens == value, (tokens >= self.keys) == asked)
        # A uniform key, a uniform new value, or a known one. `0 -` gives 0.0 where `-` gives -0.0.
        each = jnp.asarray(0 - np.log([self.keys, self.values, 1]), float_dtype())
        return jnp.where(allowed, each[asked.astype(jnp.int32) + known.astype(jnp.int32)], -jnp.inf)
