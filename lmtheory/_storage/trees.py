"""The arrays of any pytree as named tensors."""

from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._arguments.tables import is_traced
from .container import Tensors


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
        return jax.device_put(np.array(tensors[name]))  # `jnp.asarray` would compile.

    return jax.tree.map_with_path(saved, template)


def fill_weights(template: Any, tensors: Tensors, prefix: str = "") -> Any:
    """`fill`, with finite numbers wherever the template has only a shape."""
    model = fill(template, tensors, prefix)
    for path, leaf in jax.tree.leaves_with_path(template):
        name = prefix + _name(path)
        if isinstance(leaf, jax.ShapeDtypeStruct) and not np.isfinite(tensors[name]).all():
            raise ValueError(f"The tensor {name} holds NaN or infinity.")
    return model


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
