"""How well each scoring finds the task, and whether chosen demonstrations teach the plain model.

    python benchmarks/prompt_quality.py MODEL... [--queries 4] [--only scorings]

The tasks are model-labelled. Intervals are at 95%, with each of the 20 tasks as one sample.
"""

import argparse
import itertools
import tomllib
from pathlib import Path

import jax
import numpy as np
from harness import print_row
from scipy.special import log_softmax

import lmtheory as lt
from lmtheory._statistics.intervals import with_intervals

FAMILIES = tomllib.loads(Path(__file__).with_name("prompt_tasks.toml").read_text("utf-8")).values()
IN_HEADERS, SHOWN = 2, 3
SCORINGS, EVIDENCE = ("separate", "whole"), ("all", "outputs")


def example(row, task):
    return f"{row[0]}: {row[1 + task]}"


def headers(family, shown):
    return [
        f"{title}:\n" + "".join(f"{example(row, task)}\n" for row in family["rows"][:shown])
        for task, title in enumerate(family["titles"])
    ]


def trials(family):
    """For each task, each query with the other rows in a random order."""
    rng, rows = np.random.default_rng(0), family["rows"][IN_HEADERS:]
    for task in range(len(family["titles"])):
        others = [rng.permutation(np.delete(range(len(rows)), i)) for i in range(len(rows))]
        yield (
            task,
            [(row, [rows[i] for i in order]) for row, order in zip(rows, others, strict=True)],
        )


def remembering(model):
    """Separate scores of one text are the same in every trial, so each is computed once."""
    scores, known = model._scores, {}

    def remembered(headers, texts, **options):
        missing = [text for text in dict.fromkeys(texts) if (*headers, text) not in known]
        found = scores(headers, missing, **options)
        known.update({(*headers, text): x for text, x in zip(missing, found, strict=True)})
        return [known[*headers, text] for text in texts]

    model._scores = remembered
    return model


def warm(model, family, tasks):
    """Score all the lines in a few large batches, for the trials to find them remembered."""
    rows, size = family["rows"][IN_HEADERS:], len(tasks)
    lines = [f"{example(row, task)}\n" for row, task in itertools.product(rows, range(size))]
    model._scores(tasks, [(text,) for text in (*lines, *(f"{row[0]}:" for row in rows))])


def interval(values, style, within=None):
    """The mean of `[task, trial]`, and its interval if there are tasks enough for one."""
    means = np.array(values, float).reshape(1, len(values), -1).mean(axis=-1)
    mean, low, high = (x[0] for x in with_intervals("x", means, within=within).values())
    return f"{mean:{style}}" + ("" if np.isnan(low) else f" ({low:{style}} to {high:{style}})")


def log_posteriors(model, shown, queries):
    """`[scoring, evidence, task, trial, header]`, with the right task's header first."""
    found = []
    for family in FAMILIES:
        prompts = [
            [*((f"{x[0]}:", f" {x[1 + task]}\n") for x in pool[:SHOWN]), (f"{row[0]}:",)]
            for task, each in trials(family)
            for row, pool in each[:queries]
        ]
        tasks = headers(family, shown)
        apart = model._scores(tasks, [text for prompt in prompts for text in prompt])
        whole = model._scores(tasks, [sum(prompt, ()) for prompt in prompts])
        shape = 2, len(tasks), queries, 2 * SHOWN + 1, len(tasks)
        pieces = np.concatenate([x.totals for x in (*apart, *whole)]).reshape(shape)
        sums = np.stack([pieces.sum(axis=-2), pieces[..., 1::2, :].sum(axis=-2)], axis=1)
        found += [np.roll(sums[:, :, task], -task, axis=-1) for task in range(len(tasks))]
    return log_softmax(np.stack(found, axis=2), axis=-1)


def scorings(names, queries):
    """Both scorings on the same prompts. The log loss is minus the log of the right task's mass."""
    columns = "Right", "Above 0.95 and wrong", "Log loss"
    each = [f"{column}, {x}" for column in columns for x in (*SCORINGS, "difference")]
    print_row("Model", "Examples in a header", "Evidence", *each)
    found = []
    for name in names:
        model = remembering(lt.pretrained.Model(name))
        for shown in (0, IN_HEADERS):
            found.append(log_posteriors(model, shown, queries))
            compare(found[-1], name, shown)
    compare(np.concatenate(found, axis=3), "All", "both")


def compare(found, *labels):
    for evidence, logs in zip(EVIDENCE, found.swapaxes(0, 1), strict=True):
        right, cells = logs.argmax(axis=-1) == 0, []
        sure = (logs.max(axis=-1) > np.log(0.95)) & ~right
        for values, style, within in (
            (right, ".1%", (0, 1)),
            (sure, ".1%", (0, 1)),
            (-logs[..., 0], ".2f", None),
        ):
            cells += [interval(x, style, within) for x in values]
            cells.append(interval(np.diff(values.astype(float), axis=0)[0], f"+{style}"))
        print_row(*labels, evidence, *cells)


def answers(model):
    """Whether the right answer is the likeliest of the five, with no header."""
    for size in (1, 2):
        right = []
        for family in FAMILIES:
            tasks = headers(family, IN_HEADERS)
            warm(model, family, tasks)
            for task, queries in trials(family):
                right.append([])
                for row, pool in queries:
                    texts = [example(x, task) for x in pool]
                    spec = lt.pretrained.Spec(
                        dict(zip("abcde", tasks, strict=True)), [], f"{row[0]}:", pool=texts
                    )
                    chosen = lt.pretrained.choose_demonstrations(
                        spec, model, task, size=size, scoring="separate"
                    )
                    prompts = [
                        "".join(f"{texts[i]}\n" for i in shown) + spec.query
                        for shown in (chosen.indices, range(size))
                    ]
                    scores = model.log_probs(prompts, [f" {answer}\n" for answer in row[1:]])
                    right[-1].append(scores[task] == scores.max(axis=0))
        chosen, random = np.moveaxis(np.array(right, float), -1, 0)
        cells = (interval(x, ".0%", (0, 1)) for x in (chosen, random))
        print_row(model.name, size, *cells, interval(chosen - random, "+.1%"))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="+")
    parser.add_argument("--queries", type=int, default=8, choices=range(1, 9), help="For a task.")
    parser.add_argument("--only", choices=["scorings", "answers"])
    options = parser.parse_args()
    if options.only != "answers":
        scorings(options.models, options.queries)
    if options.only != "scorings":
        print_row("Model", "m", "Chosen", "Random", "Difference")
        for name in options.models:
            answers(remembering(lt.pretrained.Model(name)))
