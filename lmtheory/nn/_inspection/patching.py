"""Activation patching: one run with each of its parts taken in turn from another."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._arguments.limits import check_size, choice, require
from ..._arguments.tables import Table, is_traced, on_device
from ..._execution.compiling import compiled
from ..._execution.options import Execution
from ..._language.language import Language
from ..._language.masks import Where, counted_rows
from ..._numerics.arrays import in_blocks, in_pieces
from ..._predictors.predictor import predictions, relative_entropy
from ..._text.tokens import PAD, lengths, repeat_last_row, screen
from ..._text.vocabulary import Text
from .._models import sites as _sites
from .._models.forward import checked_ids, last_stream, read_out
from .._models.model import AbstractModel, require_model, texts_at_once
from .._models.sites import Recorder
from .._training.data import same_vocabulary

_AT_ONCE = 2**17
"""About how many numbers of the residual stream a sweep holds, so that they stay in the cache."""


def patch(
    model: AbstractModel,
    clean: Text,
    corrupted: Text,
    site: str,
    metric: Callable[[Array], Any] | None = None,
    *,
    by: Literal["head", "position"] | None = None,
    language: Language | None = None,
    where: Where = None,
) -> Float[Array, "depth place"]:
    """Find where a model keeps what tells two inputs apart, by activation patching.

    The model reads `corrupted`, with one head or position of one block taken from its run on
    `clean`. Every such choice is tried, in one compiled sweep. It reads as many texts at a time as
    fit the memory budget, which is the language's if there is one.

    Args:
        model: The model.
        clean: Ids `[..., time]`, or with a language anything that it encodes.
        corrupted: Ids of the same shape, and with the same padding.
        site: A site's name within a block, such as "z" or "resid_pre".
        metric: A JAX function from the log-probabilities `[..., time + 1, vocab]` to a number.
            By default it is the mean KL divergence, over all real rows, from the exact reader's
            prediction for `clean`, or without a language from the model's own. Lower is then
            better restored.
        by: What is patched at a time: by default a head, at a site that has heads.
        language: The language of that exact reader. Rows after its `eos` do not count.
        where: The tokens of `clean` whose rows count in the default metric, as in `lt.kl`.

    Returns:
        The metric for each block, and each head or each of the `time + 1` positions.

    Example:
        ```python
        model = lt.nn.Transformer(3, 16, width=32, depth=2, heads=4, key=jax.random.key(0))
        print(lt.nn.patch(model, [0, 2, 1], [1, 2, 1], "z", language=lt.zoo.mess3()).shape)
        # (2, 4)
        ```
    """
    require_model(model)
    if metric is not None and (language is not None or where is not None or not callable(metric)):
        raise TypeError(
            "metric must be a function of the log-probabilities. To measure against a language, "
            "or on some tokens alone, pass language= or where= and no metric."
        )
    _sites.require_site(site, [x.rpartition(".")[2] for x in model.sites if ".0." in x])
    head, position = _sites.axes(site)
    by_head = head is not None if by is None else choice(by, "by", "head", "position") == "head"
    if by_head and head is None:
        raise ValueError(f"{site} has no heads. Patch it by position, or patch z by head.")
    if language is not None:
        require(language, Language, "language")
        clean, corrupted = map(
            same_vocabulary(language, model.vocab_size).encode, (clean, corrupted)
        )
    first, second = (checked_ids(model, cast(Any, x)) for x in (clean, corrupted))
    if first.shape != second.shape:
        raise ValueError(f"clean has shape {first.shape} and corrupted {second.shape}: unequal.")
    if not is_traced((first, second)) and (lengths(first) != lengths(second)).any():
        raise ValueError("A clean text and its corrupted one have unequal lengths.")
    batch, time = first.shape[:-1], first.shape[-1]
    if not (texts := math.prod(batch)):
        raise ValueError("There are no texts to patch.")
    chosen = counted_rows(where, first, language).reshape(texts, time + 1)
    first, second = first.reshape(texts, time), second.reshape(texts, time)
    run = Execution() if language is None else language.execution
    axis, places = (
        (head, model.blocks[0].attention.heads) if by_head and head else (position, time + 1)
    )
    # Half as many texts, as the clean and the corrupted cache are both held.
    sweep = _Sweep(site, axis, places, texts_at_once(model, time, run) // 2 or 1)
    laws = (time + 1) * model.vocab_size
    if metric is not None:
        check_size((model.depth, texts, laws), "What the metric reads", "Pass fewer sequences.")
        together = max(1, run.room // (8 * model.depth * texts * laws))
        return _metrics(model, on_device(first), on_device(second), sweep, metric, batch, together)
    nats, rows, most = 0, 0, max(1, run.room // (8 * laws))
    for start in range(0, texts, most):  # The reader's laws are held for so many texts.
        ids = first[start : start + most], second[start : start + most]
        log_p = None if language is None else predictions(language, ids[0], None, throw=True)
        real = on_device(chosen[start : start + most])
        more = _divergences(model, on_device(ids[0]), on_device(ids[1]), real, sweep, log_p)
        nats, rows = nats + more[0], rows + more[1]
    return jnp.asarray(nats / rows)


class _Sweep(NamedTuple):
    site: str
    axis: int
    """That of the heads or of the positions."""
    places: int
    texts: int
    """How many passes over one text may be held at a time."""

    def parts(self, array: Array, fill: float) -> Array:
        """Texts as `[part, text, ...]`, in parts that are as even as can be."""
        return in_blocks(array, -(-len(array) // -(-len(array) // self.texts)), fill)


@compiled
def _divergences(
    model: AbstractModel,
    clean: Array,
    corrupted: Array,
    real: Array,
    sweep: _Sweep,
    log_p: Table | None,
) -> tuple[Float[Array, "depth place"], Float[Array, ""]]:
    """The sum of the KL over the rows that count, and their number."""
    counted = real if log_p is None else real & jnp.any(log_p > -jnp.inf, axis=-1)

    def of(part: tuple) -> Array:
        clean, corrupted, counted, log_p = part

        def measure(log_q: Array, own: Array) -> Array:
            reference = own if log_p is None else log_p.astype(log_q.dtype)
            return relative_entropy(reference, log_q).sum(where=counted)

        places = jnp.arange(sweep.places, dtype=jnp.int32)
        return _patched(model, clean, corrupted, sweep, places, measure)

    parts = (
        *(sweep.parts(x, PAD) for x in (clean, corrupted)),
        sweep.parts(counted, False),
        None if log_p is None else sweep.parts(jnp.asarray(log_p), 0.0),
    )
    nats = lax.map(of, parts).sum(axis=0)
    return _if_valid(nats, model, clean, corrupted), counted.sum(dtype=nats.dtype)


@compiled
def _metrics(
    model: AbstractModel,
    clean: Array,
    corrupted: Array,
    sweep: _Sweep,
    metric: Callable[[Array], Any],
    batch: tuple[int, ...],
    together: int,
) -> Float[Array, "depth place"]:
    """A metric reads every text at once, so only `together` places are tried at a time."""

    def measure(parts: Float[Array, "part text row vocab"]) -> Array:
        log_q = repeat_last_row(lax.collapse(parts, 0, 2)[: len(clean)], clean)
        log_q = _if_valid(log_q, model, clean, corrupted)
        return jnp.asarray(metric(log_q.reshape(*batch, *log_q.shape[1:])))

    def at(places: Int[Array, " place"]) -> Array:
        log_q = lax.map(
            lambda part: _patched(model, part[0], part[1], sweep, places, lambda log_q, _: log_q),
            (sweep.parts(clean, PAD), sweep.parts(corrupted, PAD)),
        )
        with jax.default_matmul_precision("highest"):
            return jax.vmap(jax.vmap(measure, 1), 1)(log_q)

    return in_pieces(at, sweep.places, together, axis=1)


def _patched(
    model: AbstractModel,
    clean: Int[Array, "text time"],
    corrupted: Int[Array, "text time"],
    sweep: _Sweep,
    places: Int[Array, " place"],
    measure: Callable[[Array, Array], Array],
) -> Float[Array, "depth place *measured"]:
    """`measure(the patched run's log-probabilities, the clean run's)`."""

    def block(site: str) -> Array:
        # Whatever cannot depend on the patch is read from the corrupted run, so it is not redone.
        earlier = set(model.sites[: model.sites.index(site)])
        # A patched state moves the later ones, and in an LSTM the later memories too.
        carries = _sites.is_carried(site)
        earlier -= {site.replace("state", "memory")}

        def one(place: Array) -> Array:
            def hook(here: str, x: Array) -> Array:
                if here != site:
                    return base.cache[here] if here in earlier else x
                chosen = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim + sweep.axis) == place
                return jnp.where(chosen, source.cache[site], x if carries else base.cache[site])

            return measure(read_out(model, last_stream(model, corrupted, hook)), own)

        most = max(1, min(_AT_ONCE // base.cache["embed"].size, sweep.texts // len(clean)))
        # A divisor, as a remainder would compile the pass a second time.
        at_once = max(n for n in range(1, most + 1) if len(places) % n == 0)
        return lax.map(one, places, batch_size=None if at_once == 1 else at_once)

    with jax.default_matmul_precision("highest"):
        own = read_out(model, last_stream(model, clean, source := Recorder()))
        last_stream(model, corrupted, base := Recorder())
        return jnp.stack([block(f"blocks.{i}.{sweep.site}") for i in range(model.depth)])


def _if_valid(result: Array, model: AbstractModel, clean: Array, corrupted: Array) -> Array:
    """NaN for traced texts that `patch` would have refused if it had known them."""
    spoilt = screen(jnp.concatenate([clean, corrupted]), model.vocab_size)[1]
    return jnp.where(spoilt.any() | (lengths(clean) != lengths(corrupted)).any(), jnp.nan, result)
