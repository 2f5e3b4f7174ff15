"""The kernels on whatever JAX runs on, beside plain JAX and the machine's own limits.

    python benchmarks/backend.py [--scale N] [kernels] [long] [accuracy] [drift] [training]

It needs no other package. Inputs are on the device before the clock starts. `--scale` multiplies
the number of tasks, to fill an accelerator.
"""

import argparse
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import plain
from harness import (
    describe_machine,
    in_each_precision,
    print_row,
    race,
    random_hmms,
    seconds,
    tolerance,
)

import lmtheory as lt
from lmtheory._numerics.logspace import with_x64

HIGHEST = jax.lax.Precision.HIGHEST


@functools.cache
def limits():
    """Operations a second in a large matmul, and bytes a second through a large array."""
    small = jax.default_backend() == "cpu"
    size, length = (2048, 2**25) if small else (8192, 2**28)
    matrix, vector = (jax.random.normal(jax.random.key(0), x) for x in ((size, size), (length,)))
    product, copy = (
        jax.jit(lambda x: jnp.matmul(x, x, precision=HIGHEST)),
        jax.jit(jnp.negative, donate_argnums=0),
    )
    held = [vector + 0]
    calls = {
        "product": lambda: product(matrix),
        "copy": lambda: held.append(copy(held.pop())) or held[0],
    }
    times = {name: result[1] for name, result in race(calls, 3).items()}
    return 2 * size**3 / times["product"], 2 * vector.nbytes / times["copy"]


def work(scale):
    """Our call, the plain one, and the operations of the algorithm that we use."""

    def hmms(language, num, length, each):
        tokens, own = language.sample(jax.random.key(0), num, length).tokens, plain.tables(language)
        calls = lambda: language.task_log_likelihoods(tokens), lambda: plain.scores(*own, tokens)
        return *calls, tokens.size * language.num_tasks * each

    yield "GINC", *hmms(lt.zoo.ginc(), 100 * scale, 1024, 2 * 10**2)
    yield "dense HMMs", *hmms(random_hmms(32 * scale, 32, 32), 128, 256, 2 * 32**2)
    yield "peaked HMMs", *hmms(random_hmms(32 * scale, 32, 32, 0.1), 128, 256, 2 * 32**2)
    yield "3-state HMMs", *hmms(random_hmms(64 * scale, 3, 3), 256, 256, 2 * 3**2 / 4)
    pool = lt.zoo.markov_pool(2048 * scale, 10)
    tokens = pool.sample(jax.random.key(0), 64, 512).tokens
    by_pair, pairs = jnp.log(pool.tasks.transitions).transpose(1, 2, 0), 64 * pool.num_tasks
    calls = lambda: pool.task_log_likelihoods(tokens), lambda: plain.chain_scores(by_pair, tokens)
    yield "pool scores", *calls, pairs * 2 * 110
    calls = lambda: pool.next_log_probs(tokens), lambda: plain.chain_predictions(by_pair, tokens)
    yield "pool predictions", *calls, pairs * 513 * 21


def check_equal(ours, theirs):
    ours = np.asarray(ours[:, 2:] if ours.ndim == 3 else ours)
    np.testing.assert_allclose(ours, theirs, tolerance(1e-9), tolerance(1e-9))


def kernels(options):
    print_row("Work", "Time (ms)", "Plain JAX (ms)", "Ratio", "Share of the matmul limit")
    for name, ours, theirs, operations in work(options.scale):
        (_, time, first), (_, peer, second) = race({0: ours, 1: theirs}, 3).values()
        check_equal(first, second)
        share = operations / time / limits()[0]
        print_row(
            name, f"{1e3 * time:.2f}", f"{1e3 * peer:.1f}", f"{peer / time:.1f}", f"{share:.1%}"
        )


def long(options):
    print_row("One text of 2^17 tokens", "In turn (ms)", "Parallel (ms)", "Ratio")
    for states in (3, 32) if jax.default_backend() != "cpu" else (3,):
        language = random_hmms(2, states, 8)
        tokens = jax.random.randint(jax.random.key(0), (1, 2**17), 0, 8, jnp.int32)
        for method in ("log_prob", "next_log_probs"):
            each = {
                x: getattr(language.with_execution(parallel_in_time=x), method)
                for x in (False, True)
            }
            calls = {flag: functools.partial(call, tokens) for flag, call in each.items()}
            (_, slow, first), (_, fast, second) = race(calls, 1).values()
            np.testing.assert_allclose(first, second, tolerance(1e-9))
            print_row(
                f"{states} states, {method}",
                f"{1e3 * slow:.0f}",
                f"{1e3 * fast:.1f}",
                f"{slow / fast:.2f}",
            )


def accuracy(options):
    """float32 against float64, on 16 sampled texts under tasks that stay hard to tell apart."""

    def results(tokens):
        for language in (
            random_hmms(16, 32, 8),
            random_hmms(16, 3, 8),
            lt.zoo.markov_pool(16, 8, alpha=50.0),
        ):
            text = (
                language.sample(jax.random.key(0), 16, tokens).tokens
                if isinstance(tokens, int)
                else next(tokens)
            )
            stream = language.condition(text[:, :8]).extend(text[:, 8:])
            hidden = isinstance(language.tasks, lt.HMMTasks)
            yield (
                np.asarray(text),
                {
                    "task_log_likelihoods, relative": jnp.log(-language.task_log_likelihoods(text)),
                    "log_prob, relative": jnp.log(-language.log_prob(text)),
                    "posterior": language.posterior(text).probs,
                    "posterior_trajectory": language.posterior_trajectory(text).probs,
                    "next_log_probs, in nats": language.next_log_probs(text),
                    "beliefs": language.beliefs(text) if hidden else jnp.zeros(()),
                    "Stream.extend": stream.posterior.probs,
                    "all_response_log_probs, in nats": stream.all_response_log_probs(2),
                },
            )

    columns = []
    for length in (128, 4096):
        with with_x64(True):
            texts, double = zip(*jax.device_get(list(results(length))), strict=True)
        with with_x64(False):
            single = [found for _, found in jax.device_get(list(results(iter(texts))))]
        gaps = jax.tree.map(lambda x, y: np.abs(x - y).max(), list(double), single)
        columns.append({name: max(each[name] for each in gaps) for name in gaps[0]})
    print_row("Largest error in float32", "128 tokens", "4,096 tokens")
    for name in columns[0]:
        print_row(name, *(f"{column[name]:.0e}" for column in columns))


def drift(options):
    """float32 against float64, on 8 tasks whose differences shrink so that they stay in doubt."""

    def languages(length):
        rng = np.random.default_rng(0)

        def near(*shape):
            table = rng.dirichlet(np.ones(shape[-1]), shape[:-1])
            table = table * np.exp(rng.normal(size=(8, *shape)) / np.sqrt(length))
            return table / table.sum(axis=-1, keepdims=True)

        yield lt.Language(lt.NGramTasks(near(2), order=0))
        yield lt.Language(lt.NGramTasks(near(8, 8)))
        for states in (3, 8):
            yield lt.Language(lt.HMMTasks(near(states), near(states, states), near(states, 8)))

    warnings.filterwarnings("ignore", "A text has more than")
    print_row("Tokens", "Largest error of posterior", "Of Stream.extend", "Under jit")
    for length in (2**8, 2**11, 2**14, 2**17, 2**20):
        with with_x64(True):
            double = list(languages(length))
            texts = [np.asarray(x.sample(jax.random.key(0), 4, length).tokens) for x in double]
            exact = np.array([x.posterior(t).probs for x, t in zip(double, texts, strict=True)])
        with with_x64(False):
            found = [
                [
                    x.posterior(text).probs,
                    x.condition().extend(text).posterior.probs,
                    jax.jit(x.posterior)(text).probs,
                ]
                for x, text in zip(languages(length), texts, strict=True)
            ]
        errors = np.abs(np.array(found) - exact[:, None]).max(axis=(0, 2, 3))
        print_row(f"{length:,}", *(f"{error:.0e}" for error in errors))


def training(options):
    print_row("Width, blocks, length, batch", "Tokens a second")
    sizes = [(64, 2, 32, 64), (256, 4, 128, 256)][: 1 if jax.default_backend() == "cpu" else 2]
    for width, depth, length, batch in sizes:
        key, language = jax.random.key(0), lt.zoo.markov_pool(8, 8)
        model = lt.nn.Transformer(8, length, width=width, depth=depth, heads=4, key=key)
        settings = {"steps": 200, "key": key, "batch_size": batch, "records": 1, "progress": False}
        call = functools.partial(lt.nn.train, model, language, **settings)
        call()
        print_row(
            (width, depth, length, batch), f"{200 * batch * (length + 1) / seconds(call)[0]:,.0f}"
        )


def main():
    parts = {part.__name__: part for part in (kernels, long, accuracy, drift, training)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--scale", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)!r}: choose from {', '.join(parts)}")
    describe_machine()
    print(f"Limits: {limits()[0] / 1e9:,.0f} GFLOP/s, {limits()[1] / 1e9:,.0f} GB/s")
    for name in options.parts or parts:
        if name in ("accuracy", "drift") and jax.config.jax_enable_x64:
            continue  # They have compared both precisions.
        print()
        parts[name](options)


if __name__ == "__main__":
    in_each_precision(main)
