"""Writing and scoring chains, beside the loops that one would write by hand.

python benchmarks/reasoning.py [--rounds 3]
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from harness import describe_machine, in_each_precision, print_row, race

import lmtheory as lt

KEY = jax.random.key(0)


@functools.partial(jax.jit, static_argnums=2)
def plain_reader(log_rows, first, length):
    """A reader of chains that keeps its log-posterior, and writes the most likely token."""

    def step(carry, _):
        log_weights, last = carry
        rows = log_rows[:, last]
        token = jax.nn.logsumexp(log_weights[:, None] + rows, axis=0).argmax()
        return (log_weights + rows[:, token], token.astype(last.dtype)), token

    start = jnp.zeros(len(log_rows))
    return jax.vmap(lambda x: jax.lax.scan(step, (start, x), length=length)[1])(first)


def read_again(predictor, prompts, length):
    """One compiled pass over the padded text for each token."""
    texts, rows = np.pad(prompts, ((0, 0), (0, length))), compiled_rows
    for place in range(prompts.shape[1], texts.shape[1]):
        texts[:, place] = np.asarray(rows(predictor, texts))[:, place].argmax(axis=1)
    return texts[:, prompts.shape[1] :]


compiled_rows = jax.jit(lambda model, texts: model.next_log_probs(texts))


def every_way(model, prompts, answers, steps):
    """The chance of the right answer, from one pass over each prompt with each chain."""
    ways = np.array(list(np.ndindex((3,) * steps)))
    chances = []
    for prompt, answer in zip(prompts, answers, strict=True):
        texts = np.hstack([np.tile(prompt, (len(ways), 1)), ways])
        rows = np.asarray(compiled_rows(model, texts))[:, len(prompt) :]
        written = np.column_stack([ways, np.full(len(ways), answer)])
        chances.append(np.exp(np.take_along_axis(rows, written[..., None], 2).sum(axis=1)).sum())
    return np.mean(chances)


def compare(name, peer, ours, theirs, rounds):
    found = race({"ours": ours, "theirs": theirs}, rounds)
    (first, later, own), (peer_first, peer_later, other) = found["ours"], found["theirs"]
    # Rounding may turn a near tie, and a greedy text then goes another way.
    assert np.isclose(own, other, rtol=1e-3).mean() > 0.9, name
    times = later, first, peer_later, peer_first
    print_row(name, peer, *(f"{x:.2f} s" for x in times), f"{peer_later / later:.2g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    describe_machine()
    print_row("Work", "Peer", "Ours", "First call", "The peer", "Its first call", "Times faster")
    rng = np.random.default_rng(0)
    tables, prompts = rng.dirichlet(np.ones(10), (64, 10)), rng.integers(10, size=(256, 1))
    reader, log_rows = lt.Language(lt.NGramTasks(tables)), jnp.log(tables)
    greedy = functools.partial(lt.generate, temperature=0)
    for length in 500, 2000:
        ours = functools.partial(greedy, reader, KEY, prompts, length)
        theirs = functools.partial(plain_reader, log_rows, prompts[:, 0], length)
        name = f"A reader of 64 chains writes 256 x {length:,} tokens"
        compare(name, "A scan in plain JAX", ours, theirs, rounds)
    prompts, shape = rng.integers(10, size=(32, 28)), {"width": 64, "depth": 2, "key": KEY}
    for name, model in [
        ("A transformer", lt.nn.Transformer(10, 128, heads=4, **shape)),
        ("An LSTM", lt.nn.Recurrent(10, 128, **shape)),
    ]:
        ours = functools.partial(greedy, model, KEY, prompts, 100)
        theirs = functools.partial(read_again, model, prompts, 100)
        compare(f"{name} writes 32 x 100 tokens", "A pass for each token", ours, theirs, rounds)
    language = lt.zoo.parity(12, 8, subsets=[range(8)])
    few = lt.sample_prompts(language, KEY, 64, 1, query_length=12)
    model, options = lt.nn.Transformer(3, 38, heads=4, **shape), {"answer_by": "sample"}
    compare(
        "A transformer's 729 chains, for 64 prompts",
        "A pass for each chain",
        lambda: lt.few_shot_curves(language, few, model, demonstrations=[1], **options)["accuracy"],
        lambda: every_way(model, np.asarray(few.tokens()), np.asarray(few.answers), 6),
        rounds,
    )


if __name__ == "__main__":
    in_each_precision(main)
