"""A model with standing edits to its activations."""

from collections.abc import Callable
from typing import Any, final

from jaxtyping import Array, Float

from .._numerics.compiling import compiled
from .._numerics.limits import require
from .._numerics.module import Module
from .._numerics.tables import TableLike
from . import _sites
from ._sites import Edits
from ._transformer import Transformer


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
        return _output(self, self.model._checked(tokens))

    def predict(self, x: Any, y: Any, mask: Any = None) -> Any:
        """For a regression model, its estimate of each y.

        Args:
            x: `[..., points, dimension]`.
            y: `[..., points]`.
            mask: False at the padding.

        Returns:
            The guesses, as `.mean`.
        """
        x, y, mask = self.model._checked(x, y, mask)
        return _output(self, x, y, mask=mask)


@compiled
def _output(model: Edited, *inputs: Any, **options: Any) -> Any:
    return model.run(*inputs, **options)[0]


def edited(model: Any, edits: Edits) -> Edited:
    """A model with some activations changed in every pass, to hand to any evaluation or check.

    Args:
        model: A transformer of `lt.nn` or `lt.regression`. If it is edited already, the new edits
            follow the old.
        edits: As in `Transformer.run`. They are compiled, so they must be pure JAX functions, and
            should index from the right, as evaluations choose their own batch shapes.

    Returns:
        A predictor.

    Example:
        ```python
        model = lt.nn.Transformer(3, 16, width=32, depth=2, heads=4, key=jax.random.key(0))
        ablated = lt.nn.edited(model, {"blocks.0.z": lambda z: z.at[..., 1, :].set(0)})
        print(lt.kl(model, ablated, [0, 2, 1]).mean() > 0)
        # True
        ```
    """
    if not hasattr(model, "sites"):
        raise TypeError(f"model must be a Transformer, not a {type(model).__name__}.")
    new = _sites.checked(edits, model.sites)
    if not isinstance(model, Edited):
        return Edited(model, new)
    both = {k: lambda x, k=k: new[k](model.edits[k](x)) for k in new if k in model.edits}
    return Edited(model.model, model.edits | new | both)


def unedited(model: Transformer | Edited) -> tuple[Transformer, Edits]:
    plain, edits = (model.model, model.edits) if isinstance(model, Edited) else (model, {})
    require(plain, Transformer, "model")
    return plain, edits
