"""The passes through a torch network: a header once, then batches of texts after its cache."""

import collections
import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from transformers import DynamicCache

from . import _config
from ._tokens import Ids

_LOGITS_AT_ONCE = 2**24
_CACHED_AT_ONCE = 2**13
"""Tokens, since each row of a batch has its own copy of the header's cache."""
_PADDING = 24
"""How many tokens of padding cost about as much as one more pass."""
_WORTH_SHARING = 128
"""The tokens that a common opening must save, to repay its own pass and the smaller batches."""

_PLAIN_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer"}
"""Layers that hold keys and values alone. Their subclasses may hold more, and do not count."""

_Keep = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From log-laws, the rows to read and the token that came after each, to the columns to keep."""


class _Job(NamedTuple):
    text: Ids
    rows: int
    """How many laws are wanted: those after the context and 0, 1, ... tokens of the text."""


def token_log_probs(
    network: Any, context: Ids, texts: Sequence[Ids]
) -> list[Float[np.ndarray, " token"]]:
    """log q(token | context, the text so far) for each token of each text. None may be empty."""
    jobs = [_Job(text, len(text)) for text in texts]
    found = _run(network, context, jobs, lambda laws, rows, after: laws[rows, after, None])
    return [rows[:, 0] for rows in found]


def next_log_probs(
    network: Any, context: Ids, texts: Sequence[Ids], among: Ids
) -> list[Float[np.ndarray, "time+1 among"]]:
    """The log-probabilities of the tokens `among` after every prefix of each text."""
    jobs = [_Job(text, len(text) + 1) for text in texts]
    return _run(network, context, jobs, lambda laws, rows, _: laws[:, list(among)][rows])


@torch.inference_mode()
def looks_ahead(network: Any) -> bool:
    """Whether a later token changes an earlier prediction, as in a masked language model."""
    # A masked model can load under the causal class without complaint, so the network is tested.
    logits = _floats(network(input_ids=_tensor(network, [(1, 2, 3), (1, 2, 0)])).logits)
    return not torch.allclose(logits[0, :2], logits[1, :2], rtol=1e-3, atol=1e-3)


@torch.inference_mode()
def _run(network: Any, context: Ids, jobs: Sequence[_Job], keep: _Keep) -> list[np.ndarray]:
    # Past the switch every position is encoded anew, so neither a cache nor a batch can span it.
    room = _config.switch(network.config) - len(context)
    short = {i: job for i, job in enumerate(jobs) if len(job.text) <= room}
    results: dict[int, np.ndarray] = {}
    if short:
        first, cache = _read_context(network, context)
        if cache:
            results = _after_cache(network, context, short, keep, first, cache)
        else:
            results = _in_batches(network, context, short, keep, {})
    whole = {i: job for i, job in enumerate(jobs) if i not in short}
    results |= _in_batches(network, context, whole, keep, {})
    if any(np.isnan(rows).any() for rows in results.values()):
        raise FloatingPointError(f"The model gave NaN in {network.dtype}.")
    return [results[i] for i in range(len(jobs))]


def _read_context(network: Any, context: Ids) -> tuple[torch.Tensor, dict[str, Any]]:
    """The law after it, `[1, vocab]`, and its cache as an argument, if rows can share that."""
    ids = _tensor(network, [context])
    last = torch.arange(len(context), device=ids.device)[None] == len(context) - 1
    output, laws = _pass(network, ids, last, use_cache=True)
    name = "cache" if "cache" in output else "past_key_values"  # transformers 5 has had both.
    cache = output.get(name)
    kinds = {type(x).__name__ for x in cache.layers} if isinstance(cache, DynamicCache) else set()
    return next(laws), {name: cache} if kinds and kinds <= _PLAIN_CACHES else {}


def _after_cache(
    network: Any,
    context: Ids,
    jobs: dict[int, _Job],
    keep: _Keep,
    first: torch.Tensor,
    cache: dict[str, Any],
) -> dict[int, np.ndarray]:
    """All the rows of each job, given the context's cache and the law `first` after it.

    The prompts with 0, 1, ... demonstrations open alike, as do those that a search compares. So a
    long common opening is read once, and becomes part of the context of the texts that have it.
    """

    def first_row(text: Ids) -> np.ndarray:
        return _host(keep(first, *_tensor(network, [(0,), text[:1] or (0,)])))

    results = {}
    while trunk := _common_opening([job.text for job in jobs.values()]):
        size, ids = len(trunk), _tensor(network, [trunk])
        everywhere = torch.ones_like(ids, dtype=torch.bool)
        output, laws = _pass(network, ids, everywhere, use_cache=True, **copy.deepcopy(cache))
        rows, after, last = [first_row(trunk)], ids[0].roll(-1), first
        for part in laws:
            places = torch.arange(len(part), device=ids.device)
            rows.append(_host(keep(part, places, after[places])))
            after, last = after[len(part) :], part[-1:]
        branches = {
            i: _Job(job.text[size:], job.rows - size)
            for i, job in jobs.items()
            if job.text[:-1][:size] == trunk
        }
        longer = {name: output[name] for name in cache}
        for i, rest in _after_cache(network, context + trunk, branches, keep, last, longer).items():
            results[i] = np.concatenate([np.concatenate(rows)[:size], rest])
        jobs = {i: job for i, job in jobs.items() if i not in branches}
    longer_jobs = {i: job for i, job in jobs.items() if job.rows > 1}
    later = _in_batches(network, context, longer_jobs, keep, cache)
    for i, job in jobs.items():
        row = first_row(job.text)
        results[i] = np.concatenate([row, later[i]]) if i in later else row
    return results


def _common_opening(texts: Sequence[Ids]) -> Ids:
    """The opening that saves most if it is read once, short of any text's end. It may be empty."""
    nodes: dict[tuple[int, int], int] = {}
    seen: collections.Counter[int] = collections.Counter()
    most, best = _WORTH_SHARING, ((), 0)
    for text in texts:
        node = -1
        for size, token in enumerate(text[:-1], 1):
            node = nodes.setdefault((node, token), len(nodes))
            # Each earlier text with this opening would save `size` tokens.
            if size * seen[node] > most:
                most, best = size * seen[node], (text, size)
            seen[node] += 1
    return best[0][: best[1]]


def _in_batches(
    network: Any, context: Ids, jobs: dict[int, _Job], keep: _Keep, cache: dict[str, Any]
) -> dict[int, np.ndarray]:
    """The rows of each job. After a cache they lack row 0, which came with the context."""
    results, lead = {}, () if cache else context
    for batch in _batches({i: len(job.text) for i, job in jobs.items()}, len(context)):
        # Padding goes on the right, where a causal model cannot see it.
        width = len(jobs[batch[0]].text)
        rows = [lead + jobs[i].text + context[:1] * (width - len(jobs[i].text)) for i in batch]
        ids = _tensor(network, rows)
        after, places = ids.roll(-1, 1), torch.arange(ids.shape[1], device=ids.device)
        stops = _tensor(network, [(len(lead) + jobs[i].rows - 1,) for i in batch])
        wanted = (places >= len(lead) - 1) & (places < stops)
        options = copy.deepcopy(cache)  # A pass writes to its cache.
        for each in options.values():
            each.reorder_cache(ids.new_zeros(len(batch)))  # Each row gets a copy of row 0.
        fed = int(stops.max()) if cache else ids.shape[1]  # A last token need not be read.
        # Texts that open alike have the same laws there, and the output layer is costly.
        sources, owners = _first_with_prefix(rows, wanted.tolist())
        distinct = wanted & _tensor(network, owners).bool()
        _, laws = _pass(network, ids[:, :fed], distinct[:, :fed], use_cache=bool(cache), **options)
        sources, targets, order, kept = _tensor(network, [sources])[0], after[wanted], [], []
        for part in laws:
            order.append(here := ((sources >= 0) & (sources < len(part))).nonzero()[:, 0])
            kept.append(keep(part, sources[here], targets[here]))
            sources = sources - len(part)
        # The laws came in the order of the distinct prefixes, and go back to that of the places.
        found = _host(torch.cat(kept)[torch.cat(order).argsort()])
        results.update(
            zip(batch, np.split(found, wanted.sum(1).cumsum(0)[:-1].tolist()), strict=True)
        )
    return results


def _first_with_prefix(rows: list[Ids], wanted: list[list[bool]]) -> tuple[Ids, list[Ids]]:
    """For each wanted place, the number of its prefix; and the places where a prefix is new."""
    nodes: dict[tuple[int, int], int] = {}
    numbers: dict[int, int] = {}
    sources, owners = [], []
    for row, marks in zip(rows, wanted, strict=True):
        node, new = -1, []
        for token, mark in zip(row, marks, strict=True):
            node = nodes.setdefault((node, token), len(nodes))
            new.append(int(node not in numbers))
            if mark:
                sources.append(numbers.setdefault(node, len(numbers)))
        owners.append(tuple(new))
    return tuple(sources), owners


def _pass(
    network: Any, ids: torch.Tensor, wanted: torch.Tensor, **options: Any
) -> tuple[dict[str, Any], Iterator[torch.Tensor]]:
    """One pass: its outputs, and the log-laws at the wanted places, a few rows at a time.

    The logits of a long text would take gigabytes. So the output layer is handed the wanted states
    in parts. Each part after the first rides on a pass over one token, because many networks cap
    or scale their logits after that layer, in code that cannot be called alone.
    """
    size = max(_LOGITS_AT_ONCE // network.get_input_embeddings().weight.shape[0], 1)
    parts: list[torch.Tensor] = []

    def first_part(states: torch.Tensor) -> torch.Tensor:
        parts.extend(states[wanted][None].split(size, dim=1))
        return parts[0]

    with _feeding_the_head(network, first_part):
        output = dict(network(input_ids=ids, **options))

    def laws(logits: torch.Tensor) -> Iterator[torch.Tensor]:
        yield _floats(logits[0] if parts else logits[wanted]).log_softmax(-1)
        for part in parts[1:]:
            with _feeding_the_head(network, lambda _, part=part: part):
                logits = network(input_ids=ids[:1, :1], use_cache=False).logits
            yield _floats(logits[0]).log_softmax(-1)

    return output, laws(output.pop("logits"))


@contextlib.contextmanager
def _feeding_the_head(
    network: Any, replace: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[None]:
    head = network.get_output_embeddings()
    if head is None:
        yield
        return
    with head.register_forward_pre_hook(lambda _, inputs: (replace(inputs[0]), *inputs[1:])):
        yield


def _batches(lengths: dict[int, int], context: int) -> Iterator[list[int]]:
    """Texts of like length, the longest first."""
    batch, padding = [], 0
    for i in sorted(lengths, key=lambda i: -lengths[i]):
        shape = len(batch) + 1, context + lengths[batch[0] if batch else i]
        padding += shape[1] - context - lengths[i]
        if batch and (math.prod(shape) > _CACHED_AT_ONCE or padding > _PADDING):
            yield batch
            batch, padding = [], 0
        batch.append(i)
    if batch:
        yield batch


def _tensor(network: Any, rows: Sequence[Ids]) -> torch.Tensor:
    return torch.tensor(rows, dtype=torch.long, device=network.device)


def _floats(logits: torch.Tensor) -> torch.Tensor:
    # A softmax in half precision would lose the differences between tasks.
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _host(values: torch.Tensor) -> np.ndarray:
    # Widened on the host, as Apple's GPUs have no float64.
    return values.cpu().numpy().astype(np.float64)
