"""Whether the default optimiser is sound for every model: its KL beside that of other choices.

python benchmarks/models.py [--width 32] [--steps 600] [--seeds 2] [--folder DIR]
"""

import argparse
import tempfile
import time

import jax
import numpy as np
import optax
from harness import describe_machine, print_row

import lmtheory as lt

MODELS = "transformer", "tied", "lstm", "gru", "linear"
LANGUAGES = {
    "new chains": lambda: lt.Language(lt.DirichletTasks(4, 1, 0.5)),
    "16 chains": lambda: lt.zoo.markov_pool(16, 4),
    "arithmetic": lambda: lt.zoo.arithmetic(leak=1.0),
}
OPTIMIZERS = "default", "muon 0.007", "muon 0.06", "adam 0.003", "adam 0.01", "adam 0.03"
ADAMS = {}


def options_of(optimizer, steps):
    if optimizer == "default":
        return {}
    kind, rate = optimizer.split()
    if kind == "muon":
        return {"learning_rate": float(rate)}
    schedule = optax.warmup_cosine_decay_schedule(0, float(rate), steps // 20, steps)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    return {"optimizer": ADAMS.setdefault(rate, adam)}  # One object is one program.


def trial(model, language, optimizer, seed, width, steps):
    language, (first, second) = LANGUAGES[language](), jax.random.split(jax.random.key(seed))
    shape = {"width": width, "depth": 2, "key": first}
    if model in ("transformer", "tied"):
        start = lt.nn.Transformer(language.vocab_size, 32, heads=4, tied=model == "tied", **shape)
    else:
        start = lt.nn.Recurrent(language.vocab_size, 32, cell=model, **shape)
    times, options = [], {"targets": "exact", "batch_size": 32} | options_of(optimizer, steps)
    options |= {"records": 2, "callback": lambda *_: times.append(time.perf_counter())}
    run = lt.nn.train(start, language, steps=steps, key=second, **options)
    return {"kl": run.history["kl"][-1], "ms": 2000 * (times[2] - times[1]) / steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("width", 32), ("steps", 600), ("seeds", 2):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--folder", help="Where to keep the runs, so that they can be resumed.")
    given = parser.parse_args()
    describe_machine("optax")
    grid = {"model": MODELS, "language": list(LANGUAGES), "optimizer": OPTIMIZERS}
    grid |= {"seed": range(given.seeds), "width": [given.width], "steps": [given.steps]}
    with tempfile.TemporaryDirectory() as folder:
        table = lt.sweep(trial, grid, given.folder or folder)
    shape = len(MODELS), len(LANGUAGES), len(OPTIMIZERS), given.seeds
    nats, ms = (table[name].reshape(shape) for name in ("kl", "ms"))
    print_row("Model", "Language", *OPTIMIZERS, "default over best", "ms a step on one core")
    for i, j in np.ndindex(shape[:2]):
        row = nats[i, j].mean(axis=1)
        cells = *(f"{x:.4f}" for x in row), f"{row[0] / row.min():.2f}", f"{ms[i, j, 0].min():.1f}"
        print_row(MODELS[i], list(LANGUAGES)[j], *cells)


if __name__ == "__main__":
    main()
