"""Recurrences that take the place of attention in a block."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid, silu, softplus
from jaxtyping import Array, Float

from ..._arguments.module import Module
from ..._numerics.arrays import is_traced
from .layers import FeedForward, Hook, Matmul, normalize, spread, unhooked

Carry: TypeAlias = dict[str, Float[Array, "*batch size"]]
"""What a cell hands from one token to the next, by the name of its site."""

Read: TypeAlias = tuple[Array, ...]
"""What a cell takes from its input. Time is the last axis but one."""

_CHUNK = 64
"""A linear recurrence is a masked product within so many tokens, and a scan between them."""


class Kept(NamedTuple):
    """All that a block needs of the tokens so far."""

    carry: Carry
    recent: Float[Array, "*batch tap size"] | None = None
    """The last few inputs of a convolution."""


class AbstractCell(Module):
    """Reads all positions at once, steps through them, and writes all at once."""

    carried: eqx.AbstractClassVar[tuple[str, ...]]
    input: eqx.AbstractVar[Float[Array, "width inner"]]
    bias: eqx.AbstractVar[Float[Array, " inner"]]
    output: eqx.AbstractVar[Float[Array, "width width"]]

    @property
    def state_size(self) -> int:
        return len(self.output)

    def start(self, batch: tuple[int, ...]) -> Kept:
        zeros = jnp.zeros((*batch, self.state_size), self.output.dtype)
        return Kept(dict.fromkeys(self.carried, zeros))

    def read(self, projected: Array, recent: Array | None) -> tuple[Read, Array | None]:
        return (projected,), recent

    @abc.abstractmethod
    def step(self, carry: Carry, read: Read, edit: Hook, matmul: Matmul) -> Carry:
        """One position. Each new value passes through `edit` before anything uses it."""

    def write(self, states: Array, read: Read) -> Float[Array, "*batch time width"]:
        return states


@final
class LSTM(AbstractCell):
    """Hochreiter and Schmidhuber (1997), with the gates in PyTorch's order: i, f, g, o."""

    carried: ClassVar[tuple[str, ...]] = "memory", "state"
    input: Float[Array, "width 4*width"]
    bias: Float[Array, " 4*width"]
    recurrence: Float[Array, "width 4*width"]
    output: Float[Array, "width width"]

    def hidden_matrices(self) -> tuple[Array, ...]:
        return self.input, self.recurrence, self.output

    def step(self, carry: Carry, read: Read, edit: Hook, matmul: Matmul) -> Carry:
        gates = read[0] + matmul(carry["state"], self.recurrence)
        add, keep, new, show = jnp.split(gates, 4, axis=-1)
        memory = edit("memory", sigmoid(keep) * carry["memory"] + sigmoid(add) * jnp.tanh(new))
        return {"memory": memory, "state": edit("state", sigmoid(show) * jnp.tanh(memory))}


@final
class GRU(AbstractCell):
    """Cho et al. (2014), in PyTorch's form and with its order of gates: r, z, n."""

    carried: ClassVar[tuple[str, ...]] = ("state",)
    input: Float[Array, "width 3*width"]
    bias: Float[Array, " 3*width"]
    recurrence: Float[Array, "width 3*width"]
    output: Float[Array, "width width"]

    def hidden_matrices(self) -> tuple[Array, ...]:
        return self.input, self.recurrence, self.output

    def step(self, carry: Carry, read: Read, edit: Hook, matmul: Matmul) -> Carry:
        now = jnp.split(read[0], 3, axis=-1)
        past = jnp.split(matmul(carry["state"], self.recurrence), 3, axis=-1)
        reset, keep = sigmoid(now[0] + past[0]), sigmoid(now[1] + past[1])
        new = jnp.tanh(now[2] + reset * past[2])
        return {"state": edit("state", keep * carry["state"] + (1 - keep) * new)}


@final
class Linear(AbstractCell):
    """The layer of Mamba-2 (Dao and Gu, 2024): state <- decay * state + step * value key^T.

    The step, and with it the decay, depends on the token, and each head has its own. The state is
    read with a query. Values, keys and queries first pass through a short convolution.
    """

    carried: ClassVar[tuple[str, ...]] = ("state",)
    input: Float[Array, "width inner"]
    """To the gate, the values, the keys, the queries and the steps, side by side."""
    bias: Float[Array, " inner"]
    taps: Float[Array, "tap mixed"]
    """The convolution. Its last row multiplies the present token."""
    log_rates: Float[Array, " head"]
    output: Float[Array, "width width"]

    def hidden_matrices(self) -> tuple[Array, ...]:
        return self.input, self.output

    @property
    def key_size(self) -> int:
        return (self.taps.shape[1] - len(self.output)) // 2

    @property
    def state_size(self) -> int:
        return len(self.output) * self.key_size

    def start(self, batch: tuple[int, ...]) -> Kept:
        recent = jnp.zeros((*batch, len(self.taps) - 1, self.taps.shape[1]), self.taps.dtype)
        return super().start(batch)._replace(recent=recent)

    def read(self, projected: Array, recent: Array | None) -> tuple[Read, Array | None]:
        assert recent is not None
        width, time, heads = len(self.output), projected.shape[-2], len(self.log_rates)
        gate, mixed, steps = jnp.split(projected, [width, len(self.bias) - heads], axis=-1)
        window = jnp.concatenate([recent, mixed], axis=-2)
        terms = [window[..., i : i + time, :] * spread(x, window) for i, x in enumerate(self.taps)]
        mixed, steps = silu(sum(terms[1:], terms[0])), softplus(steps)
        values, keys, queries = jnp.split(mixed, [width, width + self.key_size], axis=-1)
        log_decays = -steps * spread(jnp.exp(self.log_rates), steps)
        added = values * jnp.repeat(steps, width // heads, axis=-1)
        return (log_decays, added, keys, queries, values, gate), window[..., time:, :]

    def step(self, carry: Carry, read: Read, edit: Hook, matmul: Matmul) -> Carry:
        log_decays, added, keys = read[:3]
        decays = jnp.repeat(jnp.exp(log_decays), self.state_size // len(self.log_rates), axis=-1)
        new = (added[..., None] * keys[..., None, :]).reshape(decays.shape)
        return {"state": edit("state", decays * carry["state"] + new)}

    def write(self, states: Array, read: Read) -> Float[Array, "*batch time width"]:
        states = states.reshape(*states.shape[:-1], len(self.output), self.key_size)
        return self._gated(jnp.sum(states * read[3][..., None, :], axis=-1), read)

    def in_parallel(self, read: Read, matmul: Matmul) -> Float[Array, "*batch time width"]:
        """What `step` and `write` give from the start, with no loop and no state for each token."""
        *batch, time, width = read[1].shape
        chunks = -(-time // _CHUNK)
        # Even chunks need less padding than full ones and a remainder.
        size, heads = -(-time // chunks), len(self.log_rates)

        def chunked(x: Array, heads: int) -> Float[Array, "text chunk head size each"]:
            x = jnp.pad(
                x.reshape(-1, time, x.shape[-1]), ((0, 0), (0, chunks * size - time), (0, 0))
            )
            return x.reshape(len(x), chunks, size, heads, x.shape[-1] // heads).swapaxes(2, 3)

        log_decays, added, keys, queries = map(chunked, read[:4], (heads, heads, 1, 1))
        so_far = jnp.cumsum(log_decays, axis=3)
        # Masked before the exponential, as above the diagonal it would overflow.
        between = jnp.where(spread(jnp.tri(size, dtype=bool), added), so_far - so_far.mT, -jnp.inf)
        mixed = matmul(matmul(queries, keys.mT) * jnp.exp(between), added)
        # Each chunk is one affine map of the state. A scan of those gives the state at its start.
        if chunks > 1:
            whole = so_far[..., -1:, :]
            own = keys.mT @ (jnp.exp(whole - so_far) * added)
            ends = lax.associative_scan(_in_turn, (jnp.exp(whole), own), axis=1)[1]
            starts = jnp.concatenate([jnp.zeros_like(ends[:, :1]), ends[:, :-1]], axis=1)
            mixed += jnp.exp(so_far) * (queries @ starts)
        mixed = mixed.swapaxes(2, 3).reshape(*batch, chunks * size, width)
        return self._gated(mixed[..., :time, :], read)

    def _gated(self, mixed: Array, read: Read) -> Array:
        values, gate = read[4:]
        return (mixed + values) * silu(gate)


def _in_turn(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
    """Two maps `state -> decay * state + added`, as one."""
    return then[0] * first[0], then[0] * first[1] + then[1]


@final
class RecurrentBlock(Module):
    """A `Block` with a cell in the place of attention."""

    cell: AbstractCell
    feed_forward: FeedForward | None
    cell_gain: Float[Array, " width"]
    feed_forward_gain: Float[Array, " width"] | None


def recur(
    block: RecurrentBlock,
    x: Float[Array, "*batch time width"],
    hook: Hook,
    matmul: Matmul,
    kept: Kept | None,
) -> tuple[Float[Array, "*batch time width"], Kept | None]:
    """The first half of a block: the stream, and if it went on from `kept`, what it keeps now."""
    cell, x = block.cell, hook("resid_pre", x)
    carry, recent = kept or cell.start(x.shape[:-2])
    projected = matmul(normalize(x, block.cell_gain), cell.input) + spread(cell.bias, x)
    read, recent = cell.read(projected, recent)
    if isinstance(cell, Linear) and hook is unhooked and kept is None:
        mixed = cell.in_parallel(read, matmul)
    else:
        carry, states = _through(cell, carry, read, hook, matmul)
        mixed, kept = cell.write(states, read), Kept(carry, recent)
    return hook("resid_mid", x + hook("cell_out", matmul(mixed, cell.output))), kept


def _through(
    cell: AbstractCell, carry: Carry, read: Read, hook: Hook, matmul: Matmul
) -> tuple[Carry, Float[Array, "*batch time size"]]:
    """The last carry, and the state at every position."""
    by_time = tuple(jnp.moveaxis(x, -2, 0) for x in read)

    def step(carry: Carry, read: Read) -> tuple[Carry, Carry]:
        carry = cell.step(carry, read, unhooked, matmul)
        return carry, carry

    last, rows = lax.scan(step, carry, by_time)
    rows = {name: jnp.moveaxis(rows[name], 0, -2) for name in cell.carried}
    shown = {name: hook(name, x) for name, x in rows.items()}
    # A hook that only looks returns what it was given, and then the one scan is enough.
    if all(shown[name] is rows[name] for name in rows):
        return last, rows["state"]
    last, rows = _edited(functools.partial(cell.step, matmul=matmul), carry, by_time, rows, hook)
    return last, {name: hook(name, rows[name]) for name in cell.carried}["state"]


def _edited(
    step: Callable[[Carry, Read, Hook], Carry], carry: Carry, by_time: Read, rows: Carry, hook: Hook
) -> tuple[Carry, Carry]:
    """The last carry, and the rows before their edits, where each follows from the edited last one.

    An edit takes all positions at once, yet the state that it changes must reach the later ones.
    So it is called at every step, on the rows as they then are, and that step's row is kept.
    """

    def advance(now: tuple[Carry, Carry], here: tuple[Array, Read]) -> tuple[tuple, None]:
        rows, (place, read) = dict(now[1]), here

        def edit(name: str, value: Array) -> Array:
            rows[name] = lax.dynamic_update_index_in_dim(rows[name], value, place, -2)
            return lax.dynamic_index_in_dim(hook(name, rows[name]), place, value.ndim - 1, False)

        return (step(now[0], read, edit), rows), None

    places = jnp.arange(len(by_time[0]), dtype=jnp.int32)
    with jax.disable_jit(not is_traced(rows)):  # Outside `jit`, an edit is promised real arrays.
        return lax.scan(advance, (carry, rows), (places, by_time))[0]
