"""How often the dominant task is right, and whether chosen demonstrations teach the plain model.

    python benchmarks/prompt_quality.py MODEL [dominant] [whole] [answers]

The tasks are model-labelled. Intervals are 95% bootstrap intervals over the tasks.
"""

import itertools
import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
from harness import print_row

import lmtheory as lt
from lmtheory._evaluation.intervals import with_intervals

FAMILIES = tomllib.loads(Path(__file__).with_name("prompt_tasks.toml").read_text("utf-8")).values()
IN_HEADERS, MOST, WHOLE_QUERIES = 2, 3, 3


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

    def remembered(headers, texts, **_):
        missing = [text for text in dict.fromkeys(texts) if (*headers, text) not in known]
        for text, found in zip(missing, scores(headers, missing) if missing else [], strict=True):
            known[*headers, text] = found
        return [known[*headers, text] for text in texts]

    model._scores = remembered
    return model


def totals(model, tasks, texts):
    return np.array([x.totals.sum(axis=0) for x in model._scores(tasks, texts)])


def warm(model, family, tasks):
    rows, size = family["rows"][IN_HEADERS:], len(tasks)
    lines = [f"{example(row, task)}\n" for row, task in itertools.product(rows, range(size))]
    texts = [(text,) for text in (*lines, *(f"{row[0]}:" for row in rows))]
    return dict(zip((text for (text,) in texts), totals(model, tasks, texts), strict=True))


def interval(values, style):
    found = with_intervals("x", np.array(values, float).reshape(1, len(values), -1).mean(axis=-1))
    return "{:{s}} ({:{s}} to {:{s}})".format(*(x[0] for x in found.values()), s=style)


def dominant(model, whole):
    for shown in (0, IN_HEADERS):
        right, sure = [], []
        for family in FAMILIES:
            tasks = headers(family, shown)
            table = None if whole else warm(model, family, tasks)
            for task, queries in trials(family):
                prompts = [
                    (*(f"{example(x, task)}\n" for x in pool[:m]), f"{row[0]}:")
                    for row, pool in queries[: WHOLE_QUERIES if whole else None]
                    for m in ([MOST] if whole else [1, MOST])
                ]
                if whole:
                    scores = totals(model, tasks, prompts)
                else:
                    scores = np.array([sum(table[piece] for piece in text) for text in prompts])
                probs = np.asarray(jax.nn.softmax(scores)).reshape(
                    -1, 1 if whole else 2, len(tasks)
                )
                right.append(probs.argmax(axis=-1) == task)
                sure.append((probs[:, -1].max(axis=-1) > 0.95) & ~right[-1][:, -1])
        right = np.array(right)
        first = "" if whole else interval(right[..., 0], ".0%")
        names = model.name, "whole" if whole else "separate", f"{shown} examples"
        print_row(*names, first, interval(right[..., -1], ".0%"), interval(sure, ".0%"))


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
                    chosen = lt.pretrained.choose_demonstrations(spec, model, task, size=size)
                    prompts = [
                        "".join(f"{texts[i]}\n" for i in shown) + spec.query
                        for shown in (chosen.indices, range(size))
                    ]
                    scores = model.log_probs(prompts, [f" {answer}\n" for answer in row[1:]])
                    right[-1].append(scores[task] == scores.max(axis=0))
        chosen, random = np.moveaxis(np.array(right, float), -1, 0)
        cells = interval(chosen, ".0%"), interval(random, ".0%"), interval(chosen - random, "+.1%")
        print_row(model.name, size, *cells)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    name, *parts = sys.argv[1:]
    model, parts = remembering(lt.pretrained.Model(name)), parts or ["dominant", "whole", "answers"]
    print_row("Model", "Scoring", "Headers", "Right, m = 1", f"Right, m = {MOST}", "Sure and wrong")
    for part in ("dominant", "whole"):
        if part in parts:
            dominant(model, part == "whole")
    if "answers" in parts:
        print_row("Model", "m", "Chosen", "Random", "Difference")
        answers(model)
