"""The named places in a forward pass, and reading or editing the activations there."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array

from .._text.names import quote, suggest
from ._layers import Block

Edits: TypeAlias = Mapping[str, Callable[[Array], Any]]

IN_A_BLOCK = (
    *("resid_pre", "q", "k", "v", "scores", "pattern", "z", "attn_out", "resid_mid"),
    *("mlp_post", "mlp_out", "resid_post"),
)
"""In the order in which they are reached."""


def sites(blocks: Sequence[Block]) -> tuple[str, ...]:
    return "embed", *(
        f"blocks.{i}.{name}"
        for i, block in enumerate(blocks)
        for name in IN_A_BLOCK
        if block.feed_forward is not None or not name.startswith("mlp")
    )


def axes(site: str) -> tuple[int | None, int]:
    """The axis of the heads, if there is one, and that of the positions which read."""
    name = site.rpartition(".")[2]
    return (-3, -2) if name in ("scores", "pattern") else (-2, -3) if len(name) == 1 else (None, -2)


def require_site(site: Any, known: Sequence[str]) -> None:
    if not isinstance(site, str):
        raise TypeError(f"A site is a name such as {known[-1]!r}, not {site!r}.")
    if site not in known:
        lacking = "mlp" in site and not any("mlp" in name for name in known)
        cause = " This model is attention-only." if lacking else ""
        # TransformerLens spells its sites as in "blocks.0.attn.hook_z".
        near = site.replace("hook_", "").replace("attn.", "").replace("mlp.", "mlp_")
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


class Recorder:
    """A hook that makes the edits, and keeps every activation as it is after them."""

    def __init__(self, edits: Edits | None = None) -> None:
        self._edits, self.cache = edits or {}, dict[str, Array]()

    def __call__(self, site: str, activation: Array) -> Array:
        if site in self._edits:
            edited = self._edits[site](activation)
            if getattr(edited, "shape", None) != activation.shape:
                found = getattr(edited, "shape", f"a {type(edited).__name__}")
                raise ValueError(
                    f"The edit at {site} must keep the shape {activation.shape}, but returned "
                    f"{found}. An edit sees the whole batch, with a first row for the start token."
                )
            activation = jnp.asarray(edited, activation.dtype)
        self.cache[site] = activation
        return activation
