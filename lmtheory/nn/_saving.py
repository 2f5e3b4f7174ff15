"""Models and runs as a description and named tensors."""

from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.limits import MAX_ELEMENTS, choice, count, require, require_float64
from .._numerics.tables import is_traced
from .._storage.container import Tensors
from ._training import Training
from ._transformer import Transformer

KINDS = "transformer", "training"
_TENSORS_IN_A_BLOCK = 8


def describe(thing: Transformer | Training) -> tuple[dict[str, Any], Tensors]:
    if isinstance(thing, Transformer):
        return {"kind": "transformer", "settings": _settings(thing)}, named(thing)
    first = thing.model[0] if type(thing.model) is tuple else thing.model
    description = {
        "kind": "training",
        "settings": thing.settings,
        "model": _settings(first) if isinstance(first, Transformer) else None,
        "step": thing.step,
        "snapshots": list(thing.snapshots),
        "history": list(thing.history),
    }
    tensors = {"losses": thing.losses} | named(thing.model, "model.")
    tensors |= named(thing.snapshots, "snapshots.") | named(thing.history, "history.")
    return description, tensors | named(thing.optimizer_state, "optimizer.")


def rebuild(description: dict[str, Any], tensors: Tensors, template: Any = None) -> Any:
    """`template` stands in for the code of a model that is not a `Transformer`."""
    if description["kind"] == "transformer":
        return _model(_shell(description["settings"], len(tensors)), tensors)
    if template is None:
        if description["model"] is None:
            raise ValueError(
                "It holds the weights of a model of your own, but files hold no code. "
                "Pass that model to train, with this file as its checkpoint."
            )
        runs = description["settings"]["runs"]
        copies = 1 if runs is None else count(runs, "runs", 1)
        template = _shell(description["model"], len(tensors) // copies)
        template = template if runs is None else (template,) * copies
    require(description["settings"], dict, "settings")
    snapshots = dict.fromkeys(count(step, "A snapshot's step") for step in description["snapshots"])
    return Training(
        _model(template, tensors, "model."),
        count(description["step"], "step"),
        {name: tensors[f"history.{name}"] for name in description["history"]},
        tensors["losses"],
        {step: _model(template, tensors, f"snapshots.{step}.") for step in snapshots},
        {k.removeprefix("optimizer."): x for k, x in tensors.items() if k.startswith("optimizer.")},
        description["settings"],
    )


def named(tree: Any, prefix: str = "") -> Tensors:
    """The arrays of a pytree by their path, such as `blocks.0.attention.query`."""
    if is_traced(tree):
        raise TypeError("Traced weights have no values to save. Call save outside jit and grad.")
    return {
        prefix + _name(path): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if eqx.is_array(leaf)
    }


def fill(template: Any, tensors: Tensors, prefix: str = "") -> Any:
    """The inverse of `named`, for a pytree of arrays or of their shapes."""

    def saved(path: Any, leaf: Any) -> Any:
        if not (eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)):
            return leaf
        name = prefix + _name(path)
        if name not in tensors:
            raise ValueError(f"The tensor {name} is missing.")
        if _is_key(leaf):
            impl = jax.random.key_impl(cast(jax.Array, leaf))
            return jax.random.wrap_key_data(jnp.asarray(tensors[name]), impl=impl)
        found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (tensors[name], leaf))
        if found != wanted:
            raise ValueError(f"The tensor {name} is {found}, where {wanted} is needed.")
        return jnp.asarray(tensors[name])

    return jax.tree.map_with_path(saved, template)


def _model(template: Any, tensors: Tensors, prefix: str = "") -> Any:
    """`fill`, with finite weights wherever the template is a `Transformer`'s shell."""
    model = fill(template, tensors, prefix)
    for path, leaf in jax.tree.leaves_with_path(template):
        name = prefix + _name(path)
        if isinstance(leaf, jax.ShapeDtypeStruct) and not np.isfinite(tensors[name]).all():
            raise ValueError(f"The tensor {name} holds NaN or infinity.")
    return model


def _settings(model: Transformer) -> dict[str, Any]:
    if model.embedding.ndim != 2:
        raise ValueError("These are several stacked models. Save them one at a time.")
    block = model.blocks[0]
    settings = {
        "vocab_size": model.vocab_size,
        "max_length": model.max_length,
        "width": model.width,
        "depth": model.depth,
        "heads": model.heads,
        "variant": "standard" if block.attention.scaled else "paper",
        "positions": model.positions,
        "head_size": block.attention.key.shape[1] // model.heads,
        "hidden": len(block.feed_forward.first_bias),
        "token_radius": model.token_radius,
        "dtype": model.embedding.dtype.name,
    }
    if jax.tree.structure(_shell(settings)) != jax.tree.structure(model):
        raise TypeError("This model's layers were replaced by others, and files hold no code.")
    return settings


def _shell(settings: dict[str, Any], num_tensors: int | None = None) -> Transformer:
    """A model with shapes in place of weights, which a file must have the tensors to fill."""
    depth = count(settings["depth"], "depth", 1)
    if num_tensors is not None and depth * _TENSORS_IN_A_BLOCK > num_tensors:
        raise ValueError(f"It has too few tensors for {depth} blocks.")
    if count(settings["max_length"], "max_length") > MAX_ELEMENTS:
        raise ValueError(f"max_length is above the limit in a file, {MAX_ELEMENTS:,}.")
    if choice(settings["dtype"], "dtype", "float32", "float64") == "float64":
        require_float64("This model")
    return eqx.filter_eval_shape(Transformer, **settings, key=jax.random.key(0))


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
