"""Grammars beside genlm-grammar's Earley parser, and products beside plain JAX.

    python benchmarks/grammars.py [--rules cfg3_rules.json] [--rounds 3]

With `--rules`, the layered grammar is Allen-Zhu's cfg3f from that file, which is not part of this
project. Without it, it is `zoo.layered_grammar()`, which has the same sizes.
"""

import argparse
import functools
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from harness import (
    describe_machine,
    in_each_precision,
    in_fresh_process,
    peak_megabytes,
    print_row,
    race,
    seconds,
    tolerance,
)

import lmtheory as lt

KEY = jax.random.key(0)
SUMS = """
E -> E '+' T [0.35] | T [0.65]
T -> T '*' F [0.25] | F [0.75]
F -> '(' E ')' [0.42] | 'x' [0.3] | 'y' [0.28]
"""
AMBIGUOUS = """
S -> S S [0.2] | A B [0.3] | 'a' S 'b' [0.1] | 'c' [0.4]
A -> A S [0.3] | B 'a' [0.2] | 'a' [0.5]
B -> S B [0.25] | A A [0.1] | 'b' [0.45] | 'c' [0.2]
"""
CASES = [
    ("layered", 0, 512),
    ("sums", 16, 32),
    ("sums", 64, 128),
    ("sums", 256, 512),
    ("ambiguous", 32, 64),
]
"""Each grammar, with the least and the most tokens in its texts."""


def notation(grammar):
    """From the JSON form, in which a rule is `[probability, head, body]`."""
    lines = [f"%start {grammar['start']}"]
    for p, head, body in grammar["rules"]:
        children = (repr(x) if x in grammar["terminals"] else x for x in body)
        lines.append(f"{head} -> {' '.join(children)} [{p!r}]")
    return "\n".join(lines)


def language_of(name, options):
    if name != "layered":
        return lt.grammar({"sums": SUMS, "ambiguous": AMBIGUOUS}[name], max_length=1024)
    if not options.rules:
        return lt.zoo.layered_grammar(max_length=1024)
    return lt.grammar(notation(json.loads(options.rules.read_text())["cfg3f"]), max_length=1024)


def texts_of(language, num, least, most):
    """The first sentences of such lengths, padded to the longest."""
    tokens = np.asarray(lt.sample_trees(language, KEY, num * (400 if least else 2), most)[0].tokens)
    lengths = (tokens >= 0).sum(axis=1)
    tokens = tokens[lengths >= least][:num]
    assert len(tokens) == num
    return np.where(tokens == language.eos, lt.PAD, tokens)[
        :, : lengths[lengths >= least][:num].max()
    ]


def earley(language, rescaled):
    """Every next-token law from genlm-grammar, whose grammar is made ready outside the timing."""
    from genlm.grammar import CFG, EOS, Float
    from genlm.grammar.parse import earley, earley_rescaled

    tasks, words = language.tasks, language.vocabulary
    grammar = CFG(Float, "N" + tasks.symbols[0], set(words[:-1]))
    for head, bodies, probs in zip(
        tasks.symbols, tasks.bodies, np.asarray(tasks.probs[0]), strict=True
    ):
        probs = probs.astype(float) / probs.astype(float).sum()
        for body, p in zip(bodies, probs.tolist(), strict=False):
            grammar.add(p, "N" + head, *("N" + x if isinstance(x, str) else words[x] for x in body))
    model = (earley_rescaled if rescaled else earley).EarleyLM(grammar)

    def read(tokens):
        rows = []
        for text in tokens.tolist():
            model.clear_cache()
            text = tuple(words[x] for x in text if x >= 0)
            laws = (model.p_next(text[:t]) for t in range(len(text) + 1))
            rows += [[law[x] for x in (*words[:-1], EOS)] for law in laws]
        return np.array(rows)

    return read


def speed(options):
    print_row(
        "Grammar",
        "Texts, mean length",
        "lmtheory, ms a token",
        "genlm-grammar",
        "Ratio",
        "First call, s",
    )
    for name, least, most in CASES:
        language = language_of(name, options)
        tokens = texts_of(language, 16, least, most)
        real = np.pad(tokens >= 0, ((0, 0), (1, 0)), constant_values=True)
        calls = {
            rescaled: functools.partial(earley(language, rescaled), tokens) for rescaled in (0, 1)
        }
        found = race(
            {"ours": functools.partial(language.next_log_probs, tokens)} | calls, options.rounds
        )
        first, ours, rows = found.pop("ours")
        np.testing.assert_allclose(np.exp(rows)[real], found[1][2], atol=tolerance(1e-6))
        theirs = min(x[1] for x in found.values())
        each = (f"{1e3 * x / real.sum():.3f}" for x in (ours, theirs))
        size = f"16, {real.sum() / 16 - 1:.0f}"
        print_row(name, size, *each, f"{theirs / ours:.1f}", f"{first:.1f}")


def memory(name, options):
    """In this process, which is a fresh one. The texts need not be possible to cost the same."""
    language, tokens = language_of(name, options), np.zeros((64, 512), np.int32)
    taken = seconds(lambda: language.next_log_probs(tokens, throw=False))[0]
    print(json.dumps([peak_megabytes(), taken]))


def training(options):
    """The targets of 16 texts, which `train` finds for many at once, beside the rest of a step."""
    print_row("Grammar and model", "Targets, ms a step", "The rest", "The targets' share")
    for name, language, length, width, depth, steps in [
        ("layered", language_of("layered", options), 383, 64, 2, 32),
        ("layered", language_of("layered", options), 383, 128, 4, 16),
        ("hierarchy", lt.zoo.random_hierarchy(), 8, 64, 2, 512),
        ("Dyck", lt.zoo.dyck(2, 4, opens=0.8), 63, 64, 2, 128),
    ]:
        sizes = {"width": width, "depth": depth, "heads": 4}
        model = lt.nn.Transformer(language.vocab_size, length, **sizes, key=KEY)
        tokens = np.asarray(language.sample(KEY, 256, length + 1).tokens)

        def run(steps, model=model, language=language):
            more = {"batch_size": 16, "records": 1, "progress": False}
            return lt.nn.train(model, language, steps=steps, key=KEY, **more).model

        calls = {n: functools.partial(run, n * steps) for n in (1, 3)}
        calls["targets"] = functools.partial(language.next_log_probs, tokens)
        found = race(calls, options.rounds)
        targets, rest = found["targets"][1] / 16, (found[3][1] - found[1][1]) / (2 * steps)
        setting = f"{name}, {length} tokens, width {width}, {depth} blocks"
        share = f"{targets / (targets + rest):.0%}"
        print_row(setting, f"{1e3 * targets:.2f}", f"{1e3 * rest:.1f}", share)


def gradient(options):
    language = language_of("layered", options)
    tokens = texts_of(language, 16, 0, 512)
    score = eqx.filter_jit(lambda x: x.log_prob(tokens).sum())
    slope = eqx.filter_jit(eqx.filter_grad(score))
    found = race(
        {"score": lambda: score(language), "slope": lambda: slope(language)}, options.rounds
    )
    print_row(
        "Traced log_prob of 16 layered texts",
        f"{found['score'][1]:.2f} s",
        f"its gradient {found['slope'][1]:.2f} s",
        f"first call {found['slope'][0]:.0f} s",
    )


@jax.jit
def plain_filter(initial, edges, final, tokens):
    """Every next-token law of one process."""
    readout = edges @ final

    def step(state, token):
        after = state @ edges[token]
        return after / (after @ final), readout @ state

    return jax.vmap(lambda text: jax.lax.scan(step, initial, text)[1])(tokens)


@jax.jit
def plain_product(factors, parts):
    laws = [plain_filter(*factor, parts[..., i]) for i, factor in enumerate(factors)]
    return functools.reduce(
        lambda b, a: (a[..., None] + b[:, :, None]).reshape(*b.shape[:2], -1),
        map(jnp.log, laws[::-1]),
    )


def products(options):
    mess3, tom = lt.zoo.mess3(0.15, 0.6).tasks, lt.zoo.tom_quantum().tasks
    edges = np.einsum("sv,st->vst", mess3.emissions[0], mess3.transitions[0])
    one = mess3.initial[0], jnp.asarray(edges), jnp.ones(3)
    other = tom.initial[0], tom.edges[0], tom.final[0]
    print_row("Process", "lmtheory, ms", "Under jit", "Plain JAX", "First call, s")
    for name, families, factors, shape in [
        ("Tom quantum", [tom], [other], (1024, 256)),
        ("Five factors", [mess3] * 3 + [tom] * 2, [one] * 3 + [other] * 2, (1024, 8)),
    ]:
        product = lt.ProductTasks(*families)
        language = lt.Language(product if len(families) > 1 else families[0])
        tokens = np.asarray(language.sample(KEY, *shape).tokens)
        parts = np.pad(product.split(tokens), ((0, 0), (0, 1), (0, 0)))
        calls = {
            "ours": functools.partial(language.next_log_probs, tokens),
            "jitted": functools.partial(jax.jit(language.next_log_probs), tokens),
            "plain": functools.partial(plain_product, factors, parts),
        }
        found = race(calls, options.rounds)
        np.testing.assert_allclose(found["ours"][2], found["plain"][2], atol=tolerance(1e-10))
        times = (f"{1e3 * x[1]:.1f}" for x in found.values())
        print_row(f"{name}, {shape[0]} x {shape[1]}", *times, f"{found['ours'][0]:.1f}")


def main(options):
    describe_machine("genlm-grammar")
    for part in options.only:
        if part == "memory":
            for name in "layered", "sums":
                megabytes, taken = in_fresh_process("--memory", name)
                print_row(f"64 x 512 tokens, {name}", f"{megabytes:.0f} MB", f"{taken:.1f} s")
        else:
            globals()[part](options)


if __name__ == "__main__":
    parts = ["speed", "memory", "training", "gradient", "products"]
    parser = argparse.ArgumentParser()
    parser.add_argument("--rules", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--memory", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.memory:
        memory(options.memory, options)
    else:
        in_each_precision(lambda: main(options))
