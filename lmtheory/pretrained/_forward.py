"""The passes through a torch network: a header once, then batches of texts after its cache."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

_LOGITS_AT_ONCE = 2**25
_CACHED_AT_ONCE = 2**13
"""Tokens, since each row of a batch has its own copy of the header's cache."""
_PADDING = 24
"""How many tokens of padding cost about as much as one more pass."""

_PLAIN_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer"}

Ids = tuple[int, ...]


@torch.inference_mode()
def token_log_probs(
    network: Any, context: Ids, texts: Sequence[Ids]
) -> list[Float[np.ndarray, " token"]]:
    """log q(token | context, the text so far) for each token of each text. None may be empty."""
    keeps = "logits_to_keep" in inspect.signature(network.forward).parameters
    options = {"logits_to_keep": 1} if keeps else {}
    start = network(input_ids=_tensor(network, [context]), use_cache=True, **options)
    # transformers 5 has given the cache two names.
    name = "cache" if "cache" in tuple(start.keys()) else "past_key_values"
    cache = dict(start).get(name)
    kinds = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
    reusable = bool(kinds) and kinds <= _PLAIN_CACHES
    first = _floats(start.logits[0, -1]).log_softmax(-1).cpu().numpy().astype(np.float64)

    results = [first[list(text[:1])] for text in texts]
    for batch in _batches(texts, len(context), len(first), reusable):
        # Padding goes on the right, where a causal model cannot see it. A last token is not read.
        width = len(texts[batch[0]])
        ids = _tensor(network, [texts[i] + context[:1] * (width - len(texts[i])) for i in batch])
        if reusable:
            rows: Any = copy.deepcopy(cache)
            rows.reorder_cache(ids.new_zeros(len(batch)))
            logits = network(input_ids=ids[:, :-1], use_cache=True, **{name: rows}).logits
        else:
            whole = torch.cat([_tensor(network, [context] * len(batch)), ids[:, :-1]], dim=1)
            logits = network(input_ids=whole, use_cache=False).logits[:, len(context) :]
        found = [
            _floats(row).log_softmax(-1).gather(-1, after[:, None])[:, 0]
            for row, after in zip(logits, ids[:, 1:], strict=True)
        ]
        for i, row in zip(batch, torch.stack(found).cpu().numpy(), strict=True):
            results[i] = np.append(results[i], row[: len(texts[i]) - 1])
    return results


@torch.inference_mode()
def looks_ahead(network: Any) -> bool:
    """Whether a later token changes an earlier prediction, as in a masked language model."""
    logits = _floats(network(input_ids=_tensor(network, [(1, 2, 3), (1, 2, 0)])).logits)
    return not torch.allclose(logits[0, :2], logits[1, :2], rtol=1e-3, atol=1e-3)


def _batches(texts: Sequence[Ids], context: int, vocab: int, reusable: bool) -> Iterator[list[int]]:
    """Texts of like length, the longest first."""
    batch, padding = [], 0
    for i in sorted((i for i, x in enumerate(texts) if len(x) > 1), key=lambda i: -len(texts[i])):
        width, rows = len(texts[batch[0] if batch else i]), len(batch) + 1
        padding += width - len(texts[i])
        logits = rows * (width if reusable else context + width) * vocab
        full = logits > _LOGITS_AT_ONCE or rows * (context + width) > _CACHED_AT_ONCE
        if batch and (full or padding > _PADDING):
            yield batch
            batch, padding = [], 0
        batch.append(i)
    if batch:
        yield batch


def _tensor(network: Any, rows: Sequence[Ids]) -> torch.Tensor:
    return torch.tensor(rows, dtype=torch.long, device=network.device)


def _floats(logits: torch.Tensor) -> torch.Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
