"""How often each bound applies, and how tight it is: python benchmarks/tightness.py [PART ...]."""

import argparse
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import print_row

import lmtheory as lt
from lmtheory.theory._history import leaks

KEY, SHOWN = jax.random.key(0), (1, 2, 4, 8)


def pool(carry=0.0):
    return lt.Language(lt.Delimited(lt.zoo.markov_pool(8, 4).tasks, every=4, carry=carry))


def in_context(language, num):
    # phi depends on the length alone, and with carry its search takes seconds.
    phi = functools.cache(lambda longest: leaks(language, longest, sample=True))
    with mock.patch("lmtheory.theory._in_context.leaks", lambda _, longest, **__: phi(longest)):
        for m in SHOWN:
            prompts = lt.sample_prompts(language, jax.random.fold_in(KEY, m), num, m)
            yield from (lt.theory.check_icl(language, prompts[i], 1) for i in range(num))


def chains_of_thought(leak, num):
    """Any path can be meant, and pretraining has the compositions only by the leak."""
    world, before = (lt.zoo.arithmetic_world(leak=x) for x in (1.0, leak))
    language = world.as_language()
    for m in SHOWN:
        texts = np.asarray(language.sample(jax.random.fold_in(KEY, m), num, 5 * (m + 1)).tokens)
        for *shown, last in texts.reshape(num, -1, 5)[..., :4].tolist():
            yield lt.theory.check_cot(world, lt.Prompt(shown, last[0]), pretraining=before.prior)


def prompts(num):
    """The share of bounds below 1, and their median over the error."""
    print_row("Prompts", "Counted", "Printed", "Corrected", "Certificate", "Certificate within 10x")
    for name, checks in {
        "einstein": in_context(lt.zoo.einstein(), num),
        "einstein, carry 0.1": in_context(lt.zoo.einstein(carry=0.1), num),
        "8 chains": in_context(pool(), num),
        "8 chains, carry 0.1": in_context(pool(0.1), num),
        **{f"arithmetic, leak {x:g}": chains_of_thought(x, num) for x in (1e-4, 0.01, 1)},
    }.items():
        fields = "error", "total_variation", "printed_bound", "bound", "certificate"
        rows = [[getattr(check, field) for field in fields] for check in checks]
        error, distance, *bounds = np.transpose(rows)
        assert (distance <= bounds[-1]).all()
        error, *bounds = np.array([error, *bounds])[:, error > 1e-13]  # The rest may be exactly 0.
        ratios, cells = [bound / error for bound in bounds], []
        for bound, ratio in zip(bounds, ratios, strict=True):
            median = f", {np.median(ratio[bound < 1]):.2g}x" if (bound < 1).any() else ""
            cells.append(f"{np.mean(bound < 1):.0%}{median}")
        print_row(name, len(error), *cells, f"{np.mean(ratios[-1] <= 10):.0%}")


def sampled_ambiguity(language, shown, num, rng):
    """Importance sampling, as the texts that cause an error soon become too rare to draw.

    The proposal mixes, over the pairs of tasks, examples from the geometric mean of their laws.
    """
    every, size = language.tasks.text_structure().every, language.vocab_size - 1
    examples = np.indices((size,) * every).reshape(every, -1).T
    logs, log_prior = np.asarray(language.task_log_likelihoods(examples)).T, language.log_prior
    first, second = np.triu_indices(len(logs), 1)
    log_totals = np.log(np.exp(logs / 2) @ np.exp(logs / 2).T)[first, second]
    weights = np.exp(shown * (log_totals - log_totals.max()))
    scores = []
    for pair, count in enumerate(rng.multinomial(num, weights / weights.sum())):
        law = np.exp((logs[first[pair]] + logs[second[pair]]) / 2 - log_totals[pair])
        scores.append(logs[:, rng.choice(len(law), (count, shown), p=law)].sum(axis=2))
    scores = np.hstack(scores)
    roots, losers = np.exp(scores / 2), np.sort(np.exp(scores + np.array(log_prior)[:, None]), 0)
    proposal = (roots[1:] * np.cumsum(roots, axis=0)[:-1]).sum(0) / np.exp(shown * log_totals).sum()
    return np.mean(losers[:-1].sum(axis=0) / proposal)


def ambiguity(num):
    shown, rng = (1, 2, 4, 8, 16), np.random.default_rng(0)
    print_row("Upper / truth, truth / lower", "Exponent", *(f"m = {m}" for m in shown))
    for name, language in {
        "einstein": lt.zoo.einstein(),
        "8 chains": pool(),
        "arithmetic, leak 0.01": lt.zoo.arithmetic(leak=0.01),
        "arithmetic, leak 1": lt.zoo.arithmetic(leak=1.0),
    }.items():
        found = lt.theory.ambiguity_bounds(language, shown)
        truth = np.array([sampled_ambiguity(language, m, 4000 * num, rng) for m in shown])
        ratios = zip(found.upper / truth, truth / found.lower, strict=True)
        print_row(name, f"{found.exponent:.3f}", *(f"{x:.1f}, {y:,.0f}" for x, y in ratios))


def windows(num):
    """For n = 1 and delta = 0.05. The truth is the 95% quantile of the largest deviation."""
    print_row("Source", "Tokens for 0.1", "With a gap", "Bound / truth")
    for name, table in {
        "a fair coin": np.full((2, 2), 0.5),
        "a sticky chain": [[0.95, 0.05], [0.1, 0.9]],
        "3 tokens, order 2": np.random.default_rng(0).dirichlet(np.ones(3), (3, 3)),
        "period 2": [[0, 0.5, 0.5], [1, 0, 0], [1, 0, 0]],
    }.items():
        source = lt.markov.Source(table)
        need = lt.markov.tokens_for(source, 1, 0.1, 0.05, method="all windows").tokens
        texts = np.asarray(source.sample(KEY, 40 * num, need))
        truth = np.quantile(lt.markov.largest_deviation(source, lt.markov.windows(texts, 1)), 0.95)
        gapped = lt.markov.tokens_for(source, 1, 0.1, 0.05).tokens
        print_row(name, f"{need:,}", f"{gapped:,}", f"{0.1 / truth:.1f}")


@jax.jit
def logistic_deviation(gaps, key, starts=8, steps=60):
    """The largest gap in Brier risk that gradient ascent finds among logistic models of the bits.

    `gaps` is the windows' frequencies less their law, `[context, token]`. Half of the starts climb
    the gap and half its negative. The true supremum can only be larger.
    """
    n = len(gaps).bit_length() - 1
    bits = (jnp.arange(len(gaps))[:, None] >> jnp.arange(n + 1)[None] & 1) * 2 - 1
    inputs, signs = bits.astype(gaps.dtype), jnp.resize(jnp.array([1, -1], gaps.dtype), starts)
    optimizer = optax.adam(0.3, eps=1e-20)

    def heights(weights):
        guess = jax.nn.sigmoid(inputs @ weights)
        each = 2 * signs * (gaps[:, 0] @ guess**2 + gaps[:, 1] @ (1 - guess) ** 2)
        return -each.sum(), each.max()

    def step(carry, _):
        weights, state = carry
        slope, height = jax.grad(heights, has_aux=True)(weights)
        move, state = optimizer.update(slope, state)
        return (weights + move, state), height

    first = 0.3 * jax.random.normal(key, (n + 1, starts), gaps.dtype)
    return jax.lax.scan(step, (first, optimizer.init(first)), length=steps)[1].max()


def dimension(num):
    """Logistic models of the last n bits, for an accuracy of 0.1 and delta = 0.05."""
    source = lt.markov.Source([[[0.7, 0.3], [0.4, 0.6]], [[0.5, 0.5], [0.2, 0.8]]])
    print_row("n", "Printed", "Any class", "Spaced", "All windows", "Largest deviation")
    for n in 4, 8, 12, 20:
        need = functools.partial(lt.markov.tokens_for, source, n, 0.1, 0.05)
        spaced, law, found = need(dimension=n + 1), source.window_law(n + 1).ravel(), []
        for key in jax.random.split(KEY, num):
            kept = np.asarray(
                lt.markov.windows(source.sample(key, 1, spaced.tokens), n, gap=spaced.gap)
            )[0]
            counts = np.bincount(kept @ 2 ** np.arange(n, -1, -1), minlength=len(law))
            gaps = (counts / len(kept) - law).reshape(-1, 2).astype(np.float32)
            found.append(float(logistic_deviation(gaps, key)))
        printed, whole = (
            need(dimension=n + 1, method=x) for x in ("printed with tau", "all windows")
        )
        lengths = (f"{x.tokens:.2g}" for x in (printed, need(), spaced, whole))
        print_row(n, *lengths, f"{max(found):.4f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (prompts, ambiguity, windows, dimension)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--num", type=int, default=25, help="prompts for each m")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for name in options.parts:
        parts[name](options.num)
        print()
