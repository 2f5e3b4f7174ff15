"""A model with standing edits to its activations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, final, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._arguments.limits import count, counts
from ..._arguments.module import Module
from ..._arguments.ours import built_in
from ..._arguments.tables import TableLike
from ..._execution.compiling import compiled
from ..._execution.options import Execution
from ..._numerics.arrays import in_pieces
from ..._text.tokens import Tokens, lengths
from .._models import sites as _sites
from .._models.forward import checked_ids
from .._models.model import AbstractModel, require_model, texts_at_once
from .._models.sites import AnyLength, Edits

T = TypeVar("T")


@runtime_checkable
class _Editable(Protocol):
    """A model of `lt.nn`, or the one for points, which this layer cannot import."""

    @property
    def sites(self) -> tuple[str, ...]: ...


@built_in
@final
class Edited(Module):
    """A model that makes the same edits in every pass. See `edited`."""

    model: Any
    edits: dict[str, Callable[[Array], Any]]

    def __getattr__(self, name: str) -> Any:
        if name in ("vocab_size", "max_length", "dimension", "max_points", "sites"):
            return getattr(self.model, name)
        raise AttributeError(f"An edited model has no {name}. Its .model is the unedited one.")

    def run(self, *inputs: Any, **options: Any) -> tuple[Any, dict[str, Array]]:
        """The model's `run`, with these edits.

        Returns:
            The output, and each site's activation.
        """
        return self.model.run(*inputs, edits=self.edits, **options)

    def next_log_probs(self, tokens: TableLike) -> Float[Array, "*batch time+1 vocab"]:
        """The log-law of the token after each prefix.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            Row t follows the first t tokens.
        """
        return from_pass(self, tokens, _log_probs)

    def predict(self, x: Any, y: Any, mask: Any = None) -> Any:
        """For a model of points, its estimate of each y.

        Args:
            x: `[..., points, dimension]`.
            y: `[..., points]`.
            mask: False at the padding.

        Returns:
            The guesses as `.mean`, or the `.log_probs` of labels.
        """
        return predict_edited(self.model, self.edits, x, y, mask)


@functools.singledispatch
def predict_edited(model: Any, edits: Edits, x: Any, y: Any, mask: Any) -> Any:
    """The transformer for points is registered here."""
    raise TypeError("predict is for a model of points. For text, call next_log_probs.")


def _log_probs(model: AbstractModel, tokens: Array, log_probs: Array, cache: Any) -> Array:
    return log_probs


def from_pass(
    model: AbstractModel | Edited,
    tokens: TableLike,
    read: Callable[[Any, Array, Array, dict[str, Array]], T],
) -> T:
    """`read(plain model, tokens, log-probabilities, cache)`, which keeps the batch axes."""
    plain, edits = unedited(model)
    ids = checked_ids(plain, tokens)
    at_once = texts_at_once(plain, ids.shape[-1], Execution())
    # A user's edit is promised the whole batch, as it may hold a value for each text.
    if not all(isinstance(edit, AnyLength) for edit in edits.values()):
        at_once = None
    edits = _sites.by_length(edits, lengths(ids) + 1, ids.shape[-1] + 1)
    return _from_pass(plain, edits, ids, read, at_once)


@compiled
def _from_pass(
    model: AbstractModel, edits: Edits, tokens: Tokens, read: Callable[..., T], at_once: int | None
) -> T:
    def of(tokens: Any) -> T:
        with jax.default_matmul_precision("highest"):
            return read(model, tokens, *model.run(tokens, edits))

    batch = tokens.shape[:-1]
    if at_once is None or math.prod(batch) <= at_once:
        return of(tokens)
    flat = tokens.reshape(math.prod(batch), tokens.shape[-1])
    results = in_pieces(lambda texts: of(flat[texts]), len(flat), at_once)
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)


def edited(model: Any, edits: Edits) -> Edited:
    """A model with some activations changed in every pass, to hand to any evaluation or check.

    Args:
        model: A model of text or of points. If it is edited already, the new edits follow the old.
        edits: As in `Transformer.run`. They are compiled, so they must be pure JAX functions, and
            should index from the right, as evaluations choose their own batch shapes. Row -1 is
            the last row of the text that is given: the query in `few_shot_curves`, and the last
            position in `kl`.

    Returns:
        A predictor.

    Example:
        ```python
        model = lt.nn.Transformer(3, 16, width=32, depth=2, heads=4, key=jax.random.key(0))
        halved = lt.nn.edited(model, {"blocks.0.attn_out": lambda x: x / 2})
        print(lt.kl(model, halved, [0, 2, 1]).mean() > 0)
        # True
        ```
    """
    new = _sites.checked(edits, _plain(model).sites)
    if not isinstance(model, Edited):
        return Edited(model, new)
    both = {k: _in_turn(model.edits[k], new[k]) for k in new if k in model.edits}
    return Edited(model.model, model.edits | new | both)


def ablated(model: Any, block: int, head: int | Sequence[int]) -> Edited:
    """A model in which some attention heads of one block write nothing.

    Args:
        model: A transformer of text or of points. It may be edited or ablated already.
        block: The block, counting from 0.
        head: The head, counting from 0, or a list of them.

    Returns:
        A predictor in which those heads' `z` is zero.

    Example:
        ```python
        model = lt.nn.Transformer(3, 16, width=32, depth=2, heads=4, key=jax.random.key(0))
        print(lt.kl(model, lt.nn.ablated(model, block=0, head=1), [0, 2, 1]).mean() > 0)
        # True
        ```
    """
    plain: Any = _plain(model)
    require_heads(plain)
    sites = [site for site in plain.sites if site.endswith(".z")]
    silent = np.zeros((len(sites), plain.heads), bool)
    block = count(block, "block")
    heads = counts(head, "head") if np.ndim(head) else [count(head, "head")]
    for name, index, size in zip(("block", "head"), (block, max(heads)), silent.shape, strict=True):
        if index >= size:
            raise ValueError(f"There is no {name} {index}: they run from 0 to {size - 1}.")
    silent[block, heads] = True
    # Every block gets an array, so that all ablations of a model run one compiled program.
    edits = (AnyLength(jax.tree_util.Partial(_silenced, row)) for row in silent)
    return edited(model, dict(zip(sites, edits, strict=True)))


def _silenced(
    silent: Bool[Array | np.ndarray, " head"], z: Float[Array, "*batch head size"]
) -> Float[Array, "*batch head size"]:
    return jnp.where(lax.broadcast_to_rank(silent[:, None], z.ndim), 0, z)


def _in_turn(first: Callable[[Array], Any], then: Callable[[Array], Any]) -> Callable[[Array], Any]:
    # A Partial is a pytree, so the arrays in the edits are traced. A closure would be compiled
    # anew.
    both = jax.tree_util.Partial(_composed, first, then)
    return AnyLength(both) if isinstance(first, AnyLength) and isinstance(then, AnyLength) else both


def _composed(first: Callable[[Array], Any], then: Callable[[Array], Any], x: Array) -> Any:
    return then(first(x))


def require_heads(model: _Editable) -> None:
    if _sites.is_recurrent(model.sites):
        raise TypeError(
            "A Recurrent has no attention heads. Read or edit its sites, such as blocks.0.state, "
            "with run, edited or patch."
        )


def _plain(model: Any) -> _Editable:
    plain = model.model if isinstance(model, Edited) else model
    if not isinstance(plain, _Editable):
        raise TypeError(
            f"model must be a Transformer or a Recurrent, not a {type(plain).__name__}."
        )
    return plain


def unedited(model: AbstractModel | Edited) -> tuple[AbstractModel, Edits]:
    plain, edits = (model.model, model.edits) if isinstance(model, Edited) else (model, {})
    require_model(plain)
    return plain, edits
