"""Training speed beside PyTorch, eager and compiled, and the time to a fixed KL.

python benchmarks/training.py [first] [speed] [kl] [memorize]
"""

import argparse
import time
from functools import partial

import jax
import numpy as np
import optax
from harness import describe_machine, print_row, race, seconds

import lmtheory as lt

LENGTH, BATCH = 32, 64


def model(language, width=64, depth=2, length=LENGTH, seed=0, **options):
    key = jax.random.key(seed)
    return lt.nn.Transformer(
        language.vocab_size, length, width=width, depth=depth, heads=4, key=key, **options
    )


def torch_steps(documents, vocab_size, width, depth, compiled=False):
    """The same architecture with learned positions, on batches that were drawn beforehand."""
    import torch
    from with_torch import Transformer, update

    batches = torch.from_numpy(documents.astype(np.int64))
    own = Transformer(vocab_size, batches.shape[-1], width, depth)
    optimizer = torch.optim.AdamW(own.parameters(), 1e-3)
    own = torch.compile(own, dynamic=False) if compiled else own
    return lambda: [update(own, optimizer, batch) for batch in batches][-1].item()


def first():
    """A tiny model in a process that has compiled nothing, and then with other settings."""
    programs = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: programs.append(event.endswith("backend_compile_duration"))
    )
    language, key = lt.zoo.markov_pool(8, 8), jax.random.key(0)
    build = partial(model, language, 16, 1, 16)
    train = partial(lt.nn.train, language=language, key=key, progress=False)
    calls = {
        "Building it": build,
        "A first `train`": lambda: train(build(), steps=100),
        "Another learning rate": lambda: train(build(), steps=100, learning_rate=0.003),
        "Another number of steps": lambda: train(build(), steps=150),
    }
    print_row("A model of width 16 and 1 block", "Time (s)", "Programs")
    for name, call in calls.items():
        programs.clear()
        print_row(name, f"{seconds(call)[0]:.1f}", sum(programs))


def speed():
    """Whole calls of `train`, with their sampling and two records, against PyTorch's bare loop."""
    language, key, adamw = lt.zoo.markov_pool(8, 8), jax.random.key(1), optax.adamw(1e-3)
    print_row("Width, blocks, length", "Trainer", "Tokens/s", "Ratio", "First call")
    for width, depth, length, steps in (64, 2, 32, 256), (32, 2, 16, 512), (128, 4, 64, 64):
        documents = np.asarray(language.sample(key, steps * BATCH, length + 1).tokens)

        def ours(positions, start=(language, width, depth, length), steps=steps, **options):
            fresh = model(*start, positions=positions)
            options |= {"steps": steps, "key": key, "records": 1, "progress": False}
            return lambda: lt.nn.train(fresh, language, **options).losses

        theirs = documents.reshape(steps, BATCH, -1), 8, width, depth
        calls = {
            "PyTorch, AdamW": torch_steps(*theirs),
            "torch.compile, AdamW": torch_steps(*theirs, compiled=True),
            "lmtheory, AdamW, learned positions": ours("learned", optimizer=adamw),
            "lmtheory, defaults": ours("rotary"),
            "lmtheory, defaults, exact targets": ours("rotary", targets="exact"),
        }
        results = race(calls, rounds=3)
        for name, (first, later, _) in results.items():
            ratio = results["PyTorch, AdamW"][1] / later
            rate = f"{documents.size / later:,.0f}"
            print_row(f"{width}, {depth}, {length}", name, rate, f"{ratio:.2f}", f"{first:.1f} s")


def kl():
    """2,000 steps with the defaults. Times include compilation, shared out over the steps."""
    print_row("Language", "Targets", "Seed", "Final KL", "Time", "To 0.04", "To 0.02", "To 0.01")
    settings = [("8 chains", lt.zoo.markov_pool(8, 8, seed=seed), 32, seed) for seed in range(3)]
    for name, language, length, seed in [
        *settings,
        ("arithmetic", lt.zoo.arithmetic(leak=1), 33, 0),
    ]:
        for targets in "exact", "sampled":
            start, fresh = time.perf_counter(), model(language, length=length, seed=seed)
            options = {"key": jax.random.key(seed), "records": 40, "progress": False}
            history = lt.nn.train(fresh, language, steps=2000, targets=targets, **options).history
            total = time.perf_counter() - start
            reached = [history["step"][history["kl"] <= level] for level in (0.04, 0.02, 0.01)]
            times = [f"{total * at[0] / 2000:.0f} s" if len(at) else "never" for at in reached]
            print_row(name, targets, seed, f"{history['kl'][-1]:.4f}", f"{total:.0f} s", *times)


def memorize():
    """Dirichlet(1) laws after every history, so that nothing can be shared between them."""
    jax.config.update("jax_enable_x64", True)
    print_row("Tokens", "Length", "Histories", "Largest error", "Time")
    for size, length in (4, 5), (4, 6), (4, 7), (4, 8), (4, 9), (2, 16), (10, 5):
        rng = np.random.default_rng(0)
        tables = [rng.dirichlet(np.ones(size), (1, *[size] * k)) for k in range(length + 1)]

        def error(language=lt.Language(lt.TableTasks(tables)), length=length):  # noqa: B008
            try:  # No model meets this tolerance, so the error is reported.
                lt.nn.memorize(language, length, tolerance=1e-15)
            except lt.nn.MemorizationError as failure:
                return failure.error

        taken, reached = seconds(error)
        histories = sum(size**k for k in range(length + 1))
        print_row(size, length, f"{histories:,}", f"{reached:.1e}", f"{taken:.0f} s")


if __name__ == "__main__":
    parts = {"first": first, "speed": speed, "kl": kl, "memorize": memorize}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="first|speed|kl|memorize")
    names = parser.parse_args().parts
    jax.config.update("jax_enable_compilation_cache", False)
    describe_machine("optax", "torch")
    for name in names:
        parts[name]()
        print()
