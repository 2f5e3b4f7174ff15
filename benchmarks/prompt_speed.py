"""Scoring 8 tasks by 32 texts, beside one forward pass for each pair.

python benchmarks/prompt_speed.py [MODEL]
"""

import itertools
import sys

import numpy as np
import torch
from harness import print_row, race
from prompt_quality import FAMILIES, IN_HEADERS, example, headers

import lmtheory as lt


@torch.inference_mode()
def one_by_one(model, tasks, texts):
    def encode(text):
        return model.tokenizer(text, add_special_tokens=False)["input_ids"]

    scores = np.zeros((len(texts), len(tasks)))
    for (i, text), (j, header) in itertools.product(enumerate(texts), enumerate(tasks)):
        own = encode(text)
        ids = torch.tensor([[model.tokenizer.eos_token_id, *encode(header), *own]])
        logits = model.network(input_ids=ids.to(model.network.device), use_cache=False).logits
        scores[i, j] = logits[0, -len(own) - 1 : -1].log_softmax(-1)[range(len(own)), own].sum()
    return scores


if __name__ == "__main__":
    model, families = lt.pretrained.Model(*sys.argv[1:]), list(FAMILIES)[:2]
    rows = [row for family in families for row in family["rows"][IN_HEADERS:]]
    texts = [f"{example(row, task)}\n" for row in rows for task in (0, 2)]
    print(model, f"{torch.get_num_threads()} threads\n")
    print_row("Headers", "lmtheory", "One pass a pair", "Ratio", "Largest difference")
    for shown in (0, IN_HEADERS):
        tasks = [header for family in families for header in headers(family, shown)][:8]
        calls = {
            "ours": lambda tasks=tasks: model.log_probs(tasks, texts),
            "plain": lambda tasks=tasks: one_by_one(model, tasks, texts),
        }
        (_, ours, first), (_, plain, second) = race(calls, 1).values()
        times = f"{ours:.2f} s", f"{plain:.1f} s", f"{plain / ours:.1f}x"
        print_row(f"{shown} examples", *times, f"{np.abs(first - second).max():.0e}")
