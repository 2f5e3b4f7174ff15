"""Whole processes that train on 8 chains to a KL of 0.023: python benchmarks/to_a_kl.py.

One is lmtheory with exact targets. The other is a usual PyTorch script: AdamW on sampled targets,
with a warm-up and a linear decay. Both models have width 64, 2 blocks and 33 rows. Each process
imports, draws its data, trains with no cache of programs, and measures its KL once.
"""

import argparse
import json
import sys

import numpy as np

GOAL, LENGTH, BATCH, VOCAB = 0.023, 32, 64, 8


def with_lmtheory(steps, seed):
    import jax

    import lmtheory as lt

    jax.config.update("jax_enable_compilation_cache", False)
    language, key = lt.zoo.markov_pool(8, VOCAB), jax.random.key(seed)
    model = lt.nn.Transformer(VOCAB, LENGTH, width=64, depth=2, heads=4, key=key)
    options = {"steps": steps, "key": key, "targets": "exact", "records": 1, "progress": False}
    return lt.nn.train(model, language, **options).history["kl"][-1]


def with_pytorch(steps, seed, chains):
    import torch
    from with_torch import Transformer, update

    rng = np.random.default_rng(seed)

    def sample(num):
        tasks, texts = rng.integers(len(chains), size=num), [rng.integers(VOCAB, size=num)]
        for _ in range(LENGTH):
            below = chains[tasks, texts[-1]].cumsum(axis=1)[:, :-1] < rng.random((num, 1))
            texts.append(below.sum(axis=1))
        return np.stack(texts, axis=1)

    torch.manual_seed(seed)
    model = Transformer(VOCAB, LENGTH + 1, 64, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda x: min((x + 1) / 50, 1 - x / steps))
    for batch in torch.from_numpy(sample(steps * BATCH)).reshape(steps, BATCH, -1):
        update(model, optimizer, batch)
        rates.step()

    texts = sample(1024)
    moves = chains[:, texts[:, :-2], texts[:, 1:-1]]
    weights = np.cumprod(np.concatenate([np.ones_like(moves[..., :1]), moves], axis=2), axis=2)
    laws = np.einsum("kbt,kbtv->btv", weights / weights.sum(axis=0), chains[:, texts[:, :-1]])
    laws = np.concatenate([np.full_like(laws[:, :1], 1 / VOCAB), laws], axis=1)
    with torch.no_grad():
        found = model(torch.from_numpy(texts)).log_softmax(-1).numpy()
    return np.mean(np.sum(laws * (np.log(laws) - found), axis=2))


def main(options):
    from harness import describe_machine, in_fresh_process, print_row, seconds

    import lmtheory as lt

    chains = np.float64(lt.zoo.markov_pool(8, VOCAB).tasks.transitions)
    describe_machine("torch")
    print_row("By", "Seed", "Steps", "KL", "Reached", "Time (s)")
    for seed in range(options.seeds):
        for name, steps in ("lmtheory", options.ours), ("PyTorch", options.theirs):
            job = json.dumps([name, steps, seed, chains.tolist()])
            taken, kl = seconds(lambda job=job: in_fresh_process("--child", job))
            print_row(name, seed, steps, f"{kl:.4f}", kl <= GOAL, f"{taken:.1f}")


if __name__ == "__main__":
    if "--child" in sys.argv:
        name, steps, seed, chains = json.loads(sys.argv[-1])
        ours = name == "lmtheory"
        print(
            float(
                with_lmtheory(steps, seed) if ours else with_pytorch(steps, seed, np.array(chains))
            )
        )
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--ours", type=int, default=400, help="lmtheory's steps")
        parser.add_argument("--theirs", type=int, default=4000, help="PyTorch's steps")
        parser.add_argument("--seeds", type=int, default=1)
        main(parser.parse_args())
