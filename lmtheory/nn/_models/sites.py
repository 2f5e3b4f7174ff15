"""The named places in a forward pass, and reading or editing the activations there."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..._arguments.tables import is_traced, namespace, on_device
from ..._predictors.foreign import shape_of
from ..._text.names import quote, suggest
from .cells import RecurrentBlock
from .layers import Block

Edits: TypeAlias = Mapping[str, Callable[[Array], Any]]


def sites(blocks: Sequence[Block | RecurrentBlock]) -> tuple[str, ...]:
    return "embed", *(f"blocks.{i}.{name}" for i, x in enumerate(blocks) for name in _inside(x))


def _inside(block: Block | RecurrentBlock) -> tuple[str, ...]:
    """In the order in which they are reached."""
    if isinstance(block, Block):
        mixing = "q", "k", "v", "scores", "pattern", "z", "attn_out"
    else:
        mixing = *block.cell.carried, "cell_out"
    feeding = () if block.feed_forward is None else ("mlp_post", "mlp_out")
    return "resid_pre", *mixing, "resid_mid", *feeding, "resid_post"


def is_carried(site: str) -> bool:
    """Whether a change there, at one position, reaches the same site at the next."""
    return site.endswith(("memory", "state"))


def axes(site: str) -> tuple[int | None, int]:
    """The axis of the heads, if there is one, and that of the positions which read."""
    name = site.rpartition(".")[2]
    if _is_square(site):
        return -3, -2
    return (-2, -3) if name in ("q", "k", "v", "z") else (None, -2)


def is_recurrent(known: Sequence[str]) -> bool:
    return any(map(is_carried, known))


def _is_square(site: str) -> bool:
    return site.endswith(("scores", "pattern"))


def require_site(site: Any, known: Sequence[str]) -> None:
    if not isinstance(site, str):
        raise TypeError(f"A site is a name such as {known[-1]!r}, not {site!r}.")
    if site not in known:
        lacking = "mlp" in site and not any("mlp" in name for name in known)
        kind = "has no feed-forward layers" if is_recurrent(known) else "is attention-only"
        cause = f" This model {kind}." if lacking else ""
        # TransformerLens spells its sites as in "blocks.0.attn.hook_z".
        near = site.replace("hook_", "").replace("attn.", "").replace("mlp.", "mlp_")
        near = near.replace("memory", "state") if "blocks.0.memory" not in known else near
        raise ValueError(f"Unknown site {quote(site)}.{cause} {suggest(near, known)}")


def checked(edits: Edits | None, known: Sequence[str]) -> dict[str, Callable[[Array], Any]]:
    if edits is not None and not isinstance(edits, Mapping):
        raise TypeError("edits must be a dict from a site to a function of its activation.")
    for site, edit in (edits or {}).items():
        require_site(site, known)
        if not callable(edit):
            raise TypeError(
                f"The edit at {site} must be a function. To set a value: lambda _: value."
            )
    return dict(edits or {})


@final
class AnyLength(eqx.Module):
    """An edit that padding cannot mislead, so that one call serves the whole batch."""

    function: Callable[[Array], Any]

    def __call__(self, activation: Array) -> Any:
        return self.function(activation)


def by_length(edits: Edits, rows: Int[Array | np.ndarray, " *batch"], most: int) -> Edits:
    """Edits under which each text is changed as if it were alone, so that row -1 is its own last.

    `rows` is the number of real rows of each text, and `most` that of the padded batch.
    """
    cuts = range(1, most)
    if not is_traced(rows):
        found = np.unique(rows[rows < most]).tolist()
        # Where the lengths are many, taking them all lets other batches share the program.
        cuts = cuts if 4 * len(found) > most else found
    return {
        site: edit
        if isinstance(edit, AnyLength)
        else AnyLength(_ByLength(edit, rows, axes(site)[1], _is_square(site), tuple(cuts)))
        for site, edit in edits.items()
    }


@final
class _ByLength(eqx.Module):
    """The batch is cut short, and never split, as an edit may hold a value for each text."""

    function: Callable[[Array], Any]
    rows: Int[Array | np.ndarray, " *batch"]
    axis: int = eqx.field(static=True)
    is_square: bool = eqx.field(static=True)
    cuts: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, activation: Array) -> Any:
        edited = self.function(activation)
        if edited is activation or shape_of(edited) != activation.shape:
            return edited  # It only looks, or `Recorder` refuses it.
        xp = namespace(activation, edited, self.rows)
        rows = self.rows.reshape(self.rows.shape + (1,) * (activation.ndim - self.rows.ndim))
        for cut in self.cuts:
            if xp is np and not (rows == cut).any():
                continue
            corner = [slice(None)] * activation.ndim
            for axis in (self.axis, -1) if self.is_square else (self.axis,):
                corner[axis] = slice(cut)
            short = self._on_short(on_device(xp.asarray(activation)[tuple(corner)]))
            if short is not None:
                whole = _with_corner(activation, tuple(corner), short)
                edited = xp.where(rows == cut, whole, xp.asarray(edited, activation.dtype))
        return edited

    def _on_short(self, activation: Array) -> Any:
        """None if the edit holds a value for every padded row, and so says where each one goes."""
        with contextlib.suppress(IndexError, TypeError, ValueError):
            if (edited := self.function(activation)).shape == activation.shape:
                return edited
        return None


def _with_corner(array: Array, corner: tuple[slice, ...], values: Any) -> Any:
    if is_traced((array, values)):
        return array.at[corner].set(jnp.asarray(values, array.dtype))
    copy = np.array(array)  # On the host, where a new shape compiles nothing.
    copy[corner] = values
    return copy


class Recorder:
    """A hook that makes the edits, and keeps every activation as it is after them."""

    def __init__(self, edits: Edits | None = None) -> None:
        self._edits, self.cache = edits or {}, dict[str, Array]()

    def __call__(self, site: str, activation: Array) -> Array:
        if site in self._edits:
            edited = self._edits[site](activation)
            if (found := shape_of(edited)) != activation.shape:
                raise ValueError(
                    f"The edit at {site} must keep the shape {activation.shape}, but returned "
                    f"{found}. An edit sees the whole batch, with a first row for the start token."
                )
            activation = jnp.asarray(edited, activation.dtype)
        self.cache[site] = activation
        return activation
