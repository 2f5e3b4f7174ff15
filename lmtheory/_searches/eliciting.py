"""The prompt after which a predictor behaves most like one task."""

import collections
import itertools
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arguments.limits import WORKING_ELEMENTS, check_size, count, require
from .._arguments.parameters import as_laws, lawful
from .._arguments.tables import is_traced
from .._execution.progress import progress_display
from .._interface.process import require_length
from .._language.core import Progress
from .._language.language import Language, task_of_each
from .._language.responses import check_responses
from .._numerics.logspace import float_dtype, with_x64
from .._numerics.sums import RunningSum
from .._numerics.ties import first_maximum, tied_for_best
from .._predictors.parts import in_parts
from .._predictors.predictor import (
    Predictor,
    check_comparable,
    mass_outside,
    relative_entropy,
    require_room,
)
from .._predictors.responses import response_laws
from .._reader.bayes import unsharded
from .._reader.widening import with_all_digits, works_in_float64
from .._text.names import quote
from .states import MOST_NUMBERS, Search, cells_to_a_unit
from .teaching import log_mass_off

Prompts = Int[np.ndarray, "prompt time"]

_LIMIT, _PRETRAINED_LIMIT = 2**16, 2**9
_LEVELS = 32
"""The search that merges may visit this many times `limit` states, over all its lengths."""
_MOST_TOKENS = 2**10
_MOST_READ = 2**29
_POLISHED = 4


class Elicited(NamedTuple):
    """The best prompt that a search found."""

    tokens: Int[np.ndarray, " length"]
    """Its ids. `language.decode` spells them out."""
    kl: float
    """KL(the task's own law || the predictor's) for the response after it, in nats."""
    exhaustive: bool
    """Whether no prompt of this length is better. If not, this is the best of a beam search."""
    outside: float | None = None
    """The probability that a pretrained model gave to tokens that are not the language's, after the
    prompt. `kl` is for what is left, scaled up. For others it is None."""


def elicit(
    predictor: Predictor,
    language: Language,
    task: str | int,
    length: int,
    *,
    response: int = 1,
    limit: int | None = None,
    beam: int = 64,
    progress: bool = True,
) -> Elicited:
    """Find the prompt that best brings out one task in a predictor. Call it outside `jit`.

    It minimises KL(the task's own law || the predictor's) for what follows the prompt, over the
    prompts of that length that the task can write. It tries them all if it can, and otherwise
    makes a beam search, whose best it improves a token at a time. If the predictor is a `Language`,
    prompts that leave it in the same state count as one, so that long ones can all be tried too. Of
    prompts that tie, it gives the one that the task is most likely to write.

    Args:
        predictor: A model, a `Language` or any other predictor.
        language: The language that has the task. Its prior plays no part.
        task: The target, by name or id.
        length: The number of tokens in the prompt.
        response: The number of tokens after it whose law is compared. Raise it where the next token
            is the same under every task, such as a delimiter.
        limit: The most prompts that an exhaustive search may compare. By default it is 65,536, or
            512 for a pretrained model.
        beam: How many prompts the beam search keeps at each length.
        progress: Whether to show how far a beam search has come, in a terminal or a notebook.

    Returns:
        The prompt's `tokens`, its `kl`, and whether the search was `exhaustive`.

    Example:
        ```python
        coins = lt.NGramTasks([[0.5, 0.5], [0.8, 0.2]], order=0)
        language = lt.Language(coins, prior=[0.99, 0.01], vocabulary=["H", "T"])
        best = lt.elicit(language, language, 1, 12)
        print(language.decode(best.tokens), f"{best.kl:.3f}", best.exhaustive)
        # H H H H H H H H H H H H 0.016 True
        ```
    """
    require(language, Language, "language")
    require(progress, bool, "progress")
    if is_traced((predictor, language, task)):
        raise TypeError("The search depends on the tables, so call elicit outside jit.")
    length, beam = count(length, "length"), count(beam, "beam", 1)
    if length > _MOST_TOKENS:
        raise ValueError(f"length is {length:,}, and the limit is {_MOST_TOKENS:,}.")
    response = check_responses(language.vocab_size, count(response, "response", 1), ())
    empty = np.zeros((1, 0), np.int32)
    check_comparable(language, predictor, empty)
    require_room(predictor, length, response)
    for x in (x for x in (language, predictor) if isinstance(x, Language)):
        require_length(x.tasks, length + response, "The prompt and its response have {:,} tokens")
    judge = _Judge(predictor, language, int(task_of_each(language, task, empty)[0]), response)
    if limit is None:
        limit = _LIMIT if mass_outside(empty, predictor) is None else _PRETRAINED_LIMIT
        # A longer response multiplies the texts that are read for each prompt.
        limit //= language.vocab_size ** (response - 1)

    limit, prompts = count(limit, "limit"), None
    if isinstance(predictor, Language):
        prompts = _one_for_each_state(judge, length, limit)
    if prompts is None:
        prompts = _every_prompt(judge, length, limit)
    exhaustive = prompts is not None
    if prompts is None:
        prompts, kl = _polished(judge, _beam_search(judge, length, beam, progress), beam)
    else:
        kl = judge.kl(prompts)
    if not len(able := np.flatnonzero(~np.isnan(kl))):
        found = "There is no" if exhaustive else "The beam search found no"
        name = quote(language.task_names[judge.task])
        raise ValueError(
            f"{found} prompt of {length:,} tokens that the task {name} can write and then follow "
            f"with {response:,} more. Ask for a shorter prompt."
        )
    tied = able[tied_for_best(-kl[able], 0.0, float_dtype())]
    best = tied[first_maximum(np.asarray(judge.own.log_prob(prompts[tied])))]
    outside = mass_outside(prompts[[best]], predictor)
    outside = None if outside is None else float(outside[0, -1])
    return Elicited(prompts[best], max(float(kl[best]), 0.0), exhaustive, outside)


@final
class _Judge:
    """What the task and the predictor make of some prompts."""

    def __init__(self, predictor: Any, language: Language, task: int, response: int) -> None:
        self.predictor, self.language = predictor, language
        self.task, self.response = task, response
        # Alone, the task costs the same however many others there are.
        whole = unsharded(language)
        if (alone := whole.tasks.subfamily(np.array([task], np.int32))) is not None:
            self.own = Language(alone, eos=language.eos)
        else:
            self.own = whole.with_prior((np.arange(language.num_tasks) == task).astype(float))

    def kl(self, prompts: Prompts) -> Float[np.ndarray, " prompt"]:
        """It is NaN where the task has no whole response, as after the end of its texts."""

        def part(rows: np.ndarray) -> np.ndarray:
            log_p, log_q = (self._laws(x, prompts[rows]) for x in (self.own, self.predictor))
            if np.isnan(log_q).any() and not isinstance(self.predictor, Language):
                text = self.language.decode(prompts[rows][np.isnan(log_q).any(axis=1)][0])
                raise ValueError(f"The predictor's law holds NaN after {quote(text)}.")
            kl = relative_entropy(log_p, np.where(np.isnan(log_q), -np.inf, log_q))
            return np.where(np.exp(log_p).sum(axis=1) > 0.5, kl, np.nan)

        most = WORKING_ELEMENTS // self.language.vocab_size**self.response
        return in_parts(part, len(prompts), most) if len(prompts) else np.zeros(0)

    def _laws(self, reader: Any, prompts: Prompts) -> Float[np.ndarray, "prompt response"]:
        if isinstance(reader, Language) and self.response > 1:  # It reads each prompt only once.
            laws = reader.all_response_log_probs(prompts, self.response, throw=False)
            return np.asarray(laws, np.float64).reshape(len(prompts), -1)
        return response_laws(reader, self.language, prompts, self.response)

    def allowed(self, prompts: Prompts) -> Bool[np.ndarray, "prompt vocab"]:
        """The tokens with which the task can go on."""

        def part(rows: np.ndarray) -> np.ndarray:
            return response_laws(self.own, self.language, prompts[rows], 1) > -np.inf

        if not len(prompts):
            return np.zeros((0, self.language.vocab_size), bool)
        most = WORKING_ELEMENTS // self.language.vocab_size
        return in_parts(part, len(prompts), most) & _goes_on(self.language)


def _extended(prompts: Prompts, allowed: Bool[np.ndarray, "prompt vocab"]) -> Prompts:
    """In lexicographic order, so that ties go to the first."""
    owners, tokens = np.nonzero(allowed)
    return np.column_stack([prompts[owners], tokens]).astype(np.int32)


def _goes_on(language: Language) -> Bool[np.ndarray, " vocab"]:
    return np.arange(language.vocab_size) != (-1 if language.eos is None else language.eos)


def _every_prompt(judge: _Judge, length: int, limit: int) -> Prompts | None:
    """All that the task can write, or None if there are too many."""
    prompts = np.zeros((1, 0), np.int32)
    for _ in range(length):
        if (allowed := judge.allowed(prompts)).sum() > limit:
            return None
        prompts = _extended(prompts, allowed)
    return prompts


def _one_for_each_state(judge: _Judge, length: int, limit: int) -> Prompts | None:
    """The likeliest prompt that leads to each state of the task and the predictor, or None."""
    readers = [judge.own, unsharded(judge.predictor)]
    # In float32, sums of the same terms in two orders are too far apart to be known as equal.
    with with_x64(works_in_float64([x.tasks for x in readers])):
        search, work = _search(readers, length + judge.response), _LEVELS * limit
        limit = min(limit, MOST_NUMBERS // search.state_bytes)
        width = min(max(2**20 // (search.state_bytes * search.num_children), 1), 512)
        nodes, log_probs, steps = np.zeros(1, int), np.zeros(1), []
        for _ in range(length):
            parts = []
            for part in search.expand(nodes, (min(width, 16), width)):
                parts.append(part)
                if len(search) > len(nodes) + limit:
                    return None
            log_laws, children = map(np.concatenate, zip(*parts, strict=True))
            owners, tokens = np.nonzero((children >= 0) & _goes_on(judge.language))
            log_probs = log_probs[owners] + log_laws[owners, tokens]
            # Of the prompts that reach one state, the likeliest stays. Rounding and the stable sort
            # send a tie to the first.
            order = np.argsort(-log_probs.round(6), kind="stable")
            first = np.sort(order[np.unique(children[owners, tokens][order], return_index=True)[1]])
            if (work := work - len(first)) < 0:
                return None
            if not len(first):
                return np.zeros((0, length), np.int32)
            steps.append((owners[first], tokens[first]))
            # Only the newest level is expanded again, so the earlier states need no memory.
            nodes, log_probs = search.keep(children[steps[-1]]), log_probs[first]
    prompts, rows = np.zeros((len(nodes), length), np.int32), np.arange(len(nodes))
    for place, (owners, tokens) in reversed(list(enumerate(steps))):
        prompts[:, place], rows = tokens[rows], owners[rows]
    return prompts


def _search(readers: list[Language], length: int) -> Search:
    """Over the states of these readers side by side. The first says which tokens may come."""
    readers = with_all_digits(readers)
    families = [lawful(x.tasks).sized_for(length) for x in readers]
    start = [
        (tasks.initial_state(), as_laws(x.log_prior).astype(float_dtype()))
        for tasks, x in zip(families, readers, strict=True)
    ]
    return Search(_expand, families, start, cells_to_a_unit(length))


def _expand(families: list[Any], node: list[Any]) -> tuple[Array, Any, Bool[Array, " vocab"]]:
    now = [Progress(state, RunningSum.of(log_posterior)) for state, log_posterior in node]

    def child(token: Array) -> list[Any]:
        after = (x.after(tasks, token) for x, tasks in zip(now, families, strict=True))
        return [(x.state, x.log_posterior) for x in after]

    tokens = jnp.arange(families[0].vocab_size, dtype=jnp.int32)
    log_law = now[0].next_log_probs(families[0])
    return log_law, jax.vmap(child)(tokens), log_law > -jnp.inf


def _beam_search(judge: _Judge, length: int, beam: int, progress: bool) -> Prompts:
    """The last round's prompts.

    The KL after a short prompt is a poor guide where the next token tells nothing of the task. So
    the beam is shared with the best evidence for the task, and with its most typical texts.
    """
    prompts, size = np.zeros((1, 0), np.int32), judge.language.vocab_size
    # Each length tries every token after every prompt, and so does each round of `_polished`.
    shape = max(beam, 32), size**judge.response, length, length // 2
    remedy = "Ask for a shorter prompt or response, or a narrower beam."
    check_size(shape, "The texts that the beam search reads", remedy, _MOST_READ)
    with progress_display(length, "Token", progress) as show:
        for place in range(length):
            if len(prompts) > beam:
                scores = np.asarray(judge.language.task_log_likelihoods(prompts), np.float64)
                guides = judge.kl(prompts), log_mass_off(scores, judge.task), -scores[:, judge.task]
                prompts = prompts[_kept(np.array(guides), beam)]
            prompts = _extended(prompts, judge.allowed(prompts))
            show(place + 1, "")
    return prompts


def _polished(judge: _Judge, prompts: Prompts, beam: int) -> tuple[Prompts, np.ndarray]:
    """The best few with their KLs, after changes of one token for as long as those help.

    The beam fixed the early tokens before it could see what they do at the end.
    """
    length, size = prompts.shape[1], judge.language.vocab_size
    places, tokens = np.divmod(np.arange(length * size), size)
    kl, tried = judge.kl(prompts), set()
    for _ in range(max(beam // 4, 1)):  # So that it costs less than the beam did.
        order = np.argsort(kl, kind="stable")[:beam]
        prompts, kl = prompts[order], kl[order]
        fresh = next((x for x in prompts[:_POLISHED] if x.tobytes() not in tried), None)
        if fresh is None or not length or kl[0] < float(np.finfo(float_dtype()).eps):
            break
        tried.add(fresh.tobytes())
        near = np.where(places[:, None] == np.arange(length), tokens[:, None], fresh)
        near = near[(tokens != fresh[places]) & _goes_on(judge.language)[tokens]].astype(np.int32)
        known = {x.tobytes() for x in prompts}
        near = near[np.array([x.tobytes() not in known for x in near], bool)]
        near = near[np.asarray(judge.own.log_prob(near)) > -np.inf]
        prompts, kl = np.concatenate([prompts, near]), np.append(kl, judge.kl(near))
    return prompts, kl


def _kept(guides: Float[np.ndarray, "guide prompt"], beam: int) -> Int[np.ndarray, " kept"]:
    """The best by each guide in turn.

    Prompts with equal scores are as a rule the same tokens in another order, and would fill the
    beam with one state. So the second of such a kind comes after the first of every kind.
    """
    seen = collections.defaultdict(itertools.count)
    repeats = [next(seen[tuple(f"{x:.4g}" for x in scores)]) for scores in guides.T]
    orders = np.array([np.lexsort((guide, repeats)) for guide in guides])
    return np.sort(list(dict.fromkeys(orders.T.ravel().tolist()))[:beam])
