"""One pretrained transformer, and three kinds of prompt."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import random
from jaxtyping import Float, PRNGKeyArray

from .. import theory, zoo
from .._arguments.limits import choice, count, counts
from .._arguments.module import replaced
from .._drawing.style import Axes
from .._evaluation.fewshot import PromptSet, sample_prompts
from .._evaluation.task_laws import response_laws_alone
from .._language.language import Language
from .._numerics.logspace import with_x64
from .._predictors.generate import generate
from .._predictors.predictor import Predictor
from .._predictors.responses import response_laws
from .._statistics.intervals import with_intervals
from .._tasks.union import UnionTasks
from .._text.columns import Columns, cell, combine, distinct, numbers_of, rows_where
from .._text.tokens import stack
from ._report import Experiment, Result, Section, averaged, figure, lines
from ._steps import composed_paths
from ._training import trained

_STEPS, _END = 3, 7
_KINDS = "zero-shot", "few-shot", "chain of thought"
_BOTH = "transformer", "Bayes reader"


def three_prompts(
    *,
    leaks: Sequence[float] = (0.0, 0.1, 1.0),
    demonstrations: Sequence[int] = (1, 2, 4),
    num: int = 1000,
    checked: int = 16,
    steps: int = 1200,
    seed: int = 0,
) -> Columns:
    """Zero-shot, few-shot and chain-of-thought prompts, for one transformer at each leak.

    The transformer is pretrained on `zoo.arithmetic`, with the reader's laws as its targets. Half
    of the documents show every step, and the others show answers alone. It is then asked about
    paths that compose different maps. It writes greedily up to the delimiter, and its last token is
    its answer.

    Args:
        leaks: The shares of pretraining in which tasks are composed. Jiao et al. (2026) have 0.
        demonstrations: The numbers of demonstrations to try, beside none.
        num: The prompts that each accuracy is a mean over.
        checked: The prompts that each error and each bound is a mean over.
        steps: The training steps of each model.
        seed: Fixes everything that is random.

    Returns:
        A table, which `lt.plot.three_prompts` draws. The columns `transformer` and `Bayes reader`
        are accuracies. Each has an error, the largest gap from the true path's law of a response.
        `bound` is the corrected bound on the reader's error, or 1 if that is less. It is Theorem
        26's for a chain of thought, and otherwise Theorem 17's.
    """
    model_key, path_key, text_key = random.split(random.key(seed), 3)
    shown, checked = counts(demonstrations, "demonstrations", 1), count(checked, "checked", 1)
    truth = composed_paths(path_key, num)[1]
    chains = sample_prompts(
        zoo.arithmetic(), text_key, num, max(shown), query_length=1, tasks=truth
    )
    answers = replaced(chains, demonstrations=np.asarray(chains.demonstrations)[..., [0, -1]])
    rows = [(_KINDS[0], 0), *((kind, m) for kind in _KINDS[1:] for m in shown)]
    prompts = [(chains if kind == _KINDS[2] else answers).first(m) for kind, m in rows]
    texts = np.asarray(stack([x.tokens() for x in prompts]))

    right, tables = np.asarray(chains.answers), {}
    for leak in leaks:
        # The checks need float64, which a TPU lacks. Training keeps the caller's device.
        with with_x64(True), jax.default_device(jax.devices("cpu")[0]):
            bounds = _bounds(leak, jax.device_get(prompts), min(checked, num))
        language = _pretraining(leak)
        model = trained(language, texts.shape[-1] + _STEPS, steps, model_key, width=48)
        table = dict(
            zip(("prompt", "demonstrations"), map(np.array, zip(*rows, strict=True)), strict=True)
        )
        for name, predictor in zip(_BOTH, (model, language), strict=True):
            table |= with_intervals(name, _answer(predictor, texts, text_key) == right)
            errors = _errors(predictor, language, texts[:, :checked], chains, len(shown))
            table |= with_intervals(f"{name}'s error", errors)
        tables[leak] = table | with_intervals("bound", bounds)
    return combine("leak", tables)


def _pretraining(leak: float) -> Language:
    forms = [zoo.arithmetic(show, leak=leak) for show in ("steps", "answer")]
    prior = np.concatenate([x.prior for x in forms]) / 2
    tasks = UnionTasks(*(x.tasks for x in forms))
    return Language(tasks, prior, vocabulary=forms[0].vocabulary, delimiter=_END)


def _answer(predictor: Predictor, texts: np.ndarray, key: PRNGKeyArray) -> np.ndarray:
    """With no demonstration, a predictor chooses for itself whether to write the steps."""
    written = np.asarray(generate(predictor, key, texts, _STEPS, temperature=0, eos=_END))
    last = ((written >= 0) & (written != _END)).sum(axis=-1, keepdims=True) - 1
    return np.take_along_axis(written, last, axis=-1)[..., 0]


def _errors(
    predictor: Predictor, language: Language, texts: np.ndarray, chains: PromptSet, points: int
) -> Float[np.ndarray, "row num"]:
    """In the order of the rows. A chain of thought is held to all its steps."""
    num, size = texts.shape[1], language.vocab_size
    queries, tasks = np.asarray(chains.queries)[:num], np.asarray(chains.tasks)[:num]

    def laws(prompts: np.ndarray, length: int) -> np.ndarray:
        flat = prompts.reshape(-1, prompts.shape[-1])
        found = np.exp(response_laws(predictor, language, flat, length))
        return found.reshape(*prompts.shape[:-1], -1)

    # A zero-shot answer is the first token if the delimiter follows it, and otherwise the third.
    alone = laws(np.arange(_END)[:, None], _STEPS).reshape(_END, size, size, size)
    alone = alone[:, :, _END].sum(axis=2) + alone[:, :, :_END].sum(axis=(1, 2))
    answers = np.concatenate([alone[None, queries[:, 0]], laws(texts[1 : points + 1], 1)])
    family = zoo.arithmetic().tasks
    right = np.exp(response_laws_alone(family, queries, tasks, _STEPS - 1, language.execution))
    gaps = answers - right.sum(axis=1), laws(texts[points + 1 :], _STEPS) - right.reshape(num, -1)
    return np.concatenate([np.abs(x).max(axis=-1) for x in gaps])


def _bounds(leak: float, prompts: list[PromptSet], num: int) -> Float[np.ndarray, "row num"]:
    """With leak 0 the reader rules the true path out. Theorem 26 then pays for a shift of prior."""
    before, after = (zoo.arithmetic_world(leak=x) for x in (leak, leak or 1))
    answers, paths = zoo.arithmetic("answer", leak=leak), composed_paths(random.key(0), 1)[0]
    few, chains = prompts[: len(prompts) // 2 + 1], prompts[len(prompts) // 2 + 1 :]
    shown = [x.demonstrations.shape[1] for x in few]

    def each(index: int) -> list[float]:
        task, most, found = int(few[0].tasks[index]), max(shown), np.ones(len(few))
        if leak:
            prompt = few[shown.index(most)][index]
            plan = theory.demonstrations_needed(
                answers, prompt, 0.5, max_demonstrations=most, task=task
            )
            found = np.exp(plan.log_bound[shown])
        checks = (
            theory.check_cot(after, x[index], pretraining=before, path=paths[task]) for x in chains
        )
        return [*found, *(check.bound for check in checks)]

    return np.minimum([each(index) for index in range(num)], 1).T


@figure(three_prompts)
def draw(
    table: Columns, y: str = "accuracy", *, leak: float | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The transformer beside the Bayes reader, with a colour for each kind of prompt.

    Args:
        table: From `lt.experiments.three_prompts`.
        y: "accuracy", "error", or "bound" for the reader's error beside the theorems' bound.
        leak: The leak at which to draw against the demonstrations. By default all the leaks are
            drawn, with the most demonstrations.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.
    """
    names, label = list(_BOTH), "accuracy"
    if choice(y, "y", "accuracy", "error", "bound") != "accuracy":
        names, label = [f"{name}'s error" for name in _BOTH], "mean largest error"
        names = names if y == "error" else [names[1], "bound"]
    if leak is not None:
        rows = rows_where(table, leak=leak)
        ax = lines(rows, names, f"{label}, leak {leak:g}", by="prompt", ax=ax)
    else:
        shown, leaks = numbers_of(table, "demonstrations"), distinct(table, "leak")
        rows = {k: np.asarray(x)[np.isin(shown, (0, shown.max()))] for k, x in table.items()}
        # The leaks span decades and start at 0, so each gets one place on the axis.
        rows["place"] = np.searchsorted(sorted(leaks), rows["leak"])
        axis = "place", "share of pretraining that composes tasks"
        ax = lines(rows, names, label, axis, by="prompt", ax=ax)
        ax.set_xticks(range(len(leaks)), [f"{x:g}" for x in sorted(leaks)])
    ax.set_ylim(0, 1.04)
    return ax


EXPERIMENTS = [
    Experiment(
        three_prompts,
        draw,
        full={"leaks": (0.0, 0.01, 0.1, 1.0), "num": 4000, "checked": 64, "steps": 4000},
        cost=4,
        over_seeds=averaged("leak", "prompt", "demonstrations"),
    )
]


def section(result: Result) -> Section:
    table, leaks = result.table, result.settings["leaks"]
    most, some = max(table["demonstrations"]), leaks[-2:][0] or leaks[-1]

    def at(column: str, leak: float, kind: str) -> float:
        shown = 0 if kind == _KINDS[0] else most
        return cell(table, column, leak=leak, prompt=kind, demonstrations=shown)

    def scores(name: str, leak: float) -> str:
        zero, few, chain = (f"{at(name, leak, kind):.0%}" for kind in _KINDS)
        return f"{zero} zero-shot, {few} few-shot and {chain} with a chain of thought"

    return Section(
        "Zero-shot, few-shot and chain of thought",
        "A pretrained model should do best when the demonstrations show every step, even on a "
        "composition of tasks that pretraining never had.",
        f"With the paper's pretraining, the transformer scores {scores(_BOTH[0], leaks[0])}. "
        f"Chance is {1 / _END:.0%}. If {some:.0%} of the documents compose tasks, it scores "
        f"{scores(_BOTH[0], some)}.",
        "A document applies three maps modulo 7 to each of its inputs, and half of the documents "
        "show the steps. In the paper's pretraining the three maps are the same. The leak is the "
        "share of documents that draw all three freely. For each leak, one transformer of two "
        f"blocks is trained for {result.settings['steps']:,} updates, on the reader's laws. "
        "It then answers "
        f"{result.settings['num']:,} prompts of each kind that mix different maps, by writing "
        f"greedily. {result.seeds_note}",
        [
            result.chart(f"How often the answer is right, with none or {most} demonstrations."),
            result.chart(f"The same at leak {some:g}, as the demonstrations add up.", leak=some),
            result.chart("The largest error in the probability of a response.", y="error"),
            result.chart(
                "The reader's error under its corrected bound: Theorem 26 for chains of thought, "
                "and otherwise Theorem 17. A bound of 1 says nothing.",
                y="bound",
            ),
        ],
        [
            ["Accuracy at leak", *(f"{leak:g}" for leak in leaks)],
            *(
                [f"{kind.capitalize()}, {name}", *(f"{at(name, x, kind):.0%}" for x in leaks)]
                for kind in _KINDS
                for name in _BOTH
            ),
        ],
    )
