"""Scoring 8 tasks by 32 texts beside one forward pass for each pair, and a long text's memory.

python benchmarks/prompt_speed.py [MODEL]
"""

import itertools
import json
import sys
import tempfile

import numpy as np
import torch
import transformers
from harness import in_fresh_process, peak_megabytes, print_row, race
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


def long_text(folder):
    """The megabytes that 4,000 tokens add to the peak."""
    model = lt.pretrained.Model(folder)
    before = peak_megabytes()
    model.log_probs(["A header"], [" one" * 4000])
    return peak_megabytes() - before


def wide_network(model, folder):
    """Random weights, and a vocabulary of 150,000."""
    sizes = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8}
    config = transformers.LlamaConfig(
        vocab_size=150_000, intermediate_size=1024, max_position_embeddings=8192, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    if "--long" in sys.argv:
        print(json.dumps(long_text(sys.argv[-1])))
        sys.exit()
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
    with tempfile.TemporaryDirectory() as folder:
        added = in_fresh_process("--long", wide_network(model, folder))
    print(f"\n4,000 tokens with a vocabulary of 150,000: {added:.0f} MB beyond the network")
