"""How each scoring does on flipped labels, and on headers that are only an instruction.

    python benchmarks/prompt_labels.py MODEL [chat]

The tasks are model-labelled. Each cell is how often the right task leads, with a 95% interval
over the tasks where there are enough of them.
"""

import itertools
import sys
import tomllib
from pathlib import Path

import numpy as np
from harness import print_row
from prompt_quality import FAMILIES, interval, trials

import lmtheory as lt

LABELLED = tomllib.loads(Path(__file__).with_name("prompt_labels.toml").read_text("utf-8")).values()
FLIPPED_TRIALS, INSTRUCTED_TRIALS, TEMPLATE = 4, 2, "{input}: {output}"


def flipped(shown):
    """For each task: the headers, its index, and prompts of four pairs and a query."""
    rng = np.random.default_rng(0)
    for family in LABELLED:
        (one, other), noun = family["labels"], family["noun"]
        rows = [(x, side) for side, key in enumerate(("first", "second")) for x in family[key][1:]]
        headers = [
            f"Label each {noun} as {one} or {other}.\n",
            f"Label each {noun} with the opposite: {other} for {one}, and {one} for {other}.\n",
        ]
        for task, side in itertools.product(range(2), range(shown)):
            text = family[("first", "second")[side]][0]
            headers[task] += f"{text}: {family['labels'][side ^ task]}\n"
        for task in range(2):
            orders = [[rows[i] for i in rng.permutation(len(rows))] for _ in range(FLIPPED_TRIALS)]
            pairs = [[(x, family["labels"][side ^ task]) for x, side in order] for order in orders]
            yield headers, task, [(each[:4], each[4][0]) for each in pairs]


def instructed():
    """The tasks of prompt_quality.py, with three pairs and no example in a header."""
    for family in FAMILIES:
        kinds = [title.partition(" and ")[::2] for title in family["titles"]]
        headers = [f"I will list {x.lower()}. Reply with {y}.\n" for x, y in kinds]
        for task, queries in trials(family):
            prompts = [([(x[0], x[1 + task]) for x in pool[:3]], row[0]) for row, pool in queries]
            yield headers, task, prompts[:INSTRUCTED_TRIALS]


def right(model, chat, headers, task, pairs, query):
    """Whether the task leads, by each scoring and each kind of evidence."""
    shown = [{"input": x, "output": y} for x, y in pairs]
    tasks, template = dict(zip("abcde", headers, strict=False)), None if chat else TEMPLATE
    spec = lt.pretrained.Spec(tasks, shown, query, template=template, chat=chat)
    for scoring in ("separate", "whole"):
        inputs, outputs, asked = lt.pretrained.contributions(spec, model, scoring=scoring)
        yield outputs.sum(axis=0).argmax() == task
        yield (outputs.sum(axis=0) + inputs.sum(axis=0) + asked).argmax() == task


if __name__ == "__main__":
    model, chat = lt.pretrained.Model(sys.argv[1]), "chat" in sys.argv[2:]
    columns = [f"{x}, {y}" for x in ("Separate", "Whole") for y in ("outputs", "all")]
    print_row("Model", "Tasks", *columns)
    suites = {"flipped": flipped(0), "flipped, 2 examples": flipped(2), "instruction": instructed()}
    for name, suite in suites.items():
        found = np.array(
            [
                [list(right(model, chat, headers, task, *prompt)) for prompt in prompts]
                for headers, task, prompts in suite
            ]
        )
        cells = (interval(column, ".0%", (0, 1)) for column in np.moveaxis(found, -1, 0))
        print_row(model.name + ", chat" * chat, name, *cells)
