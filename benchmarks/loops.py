"""How many steps one long text takes in turn: python benchmarks/loops.py [--tokens N].

On an accelerator each step of a loop costs microseconds, and a conditional in it waits for the
host. This counts both in the traced program, so it needs no accelerator and runs nothing.
"""

import argparse
import contextlib
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import lmtheory as lt


class Count(NamedTuple):
    steps: int
    conditionals: int
    """Those inside a loop, each as often as it is met."""


def count(jaxpr, in_loop=False):
    """Of a conditional it takes the cheapest branch, as the other is the underflow's fallback."""
    steps = conditionals = 0
    for equation in jaxpr.eqns:
        name, values = equation.primitive.name, jax.tree.leaves(equation.params)
        if name == "while":
            raise ValueError("The length of a while loop is not known.")
        inner = [getattr(x, "jaxpr", x) for x in values if hasattr(x, "eqns")]
        repeats = equation.params["length"] if name == "scan" else 1
        counts = [count(x, in_loop or repeats > 1) for x in inner] or [Count(0, 0)]
        own = min(counts) if name == "cond" else Count(*map(sum, zip(*counts, strict=True)))
        steps += repeats * (own.steps + (name == "scan"))
        conditionals += repeats * own.conditionals + (name == "cond" and in_loop)
    return Count(steps, conditionals)


@contextlib.contextmanager
def as_on(backend):
    """The solvers choose as they would there. The programs still run where JAX runs."""
    jax.clear_caches()
    try:
        with mock.patch.object(jax, "default_backend", return_value=backend):
            yield
    finally:
        jax.clear_caches()


def counted(call, length):
    return count(jax.make_jaxpr(call)(jax.ShapeDtypeStruct((length,), np.int32)).jaxpr)


def work(length):
    from harness import random_hmms

    predicted = {
        "8 chains": lt.zoo.markov_pool(8, 8),
        "Dirichlet chains": lt.Language(lt.DirichletTasks(10, 2, 1.0)),
        "Context trees of depth 4": lt.Language(lt.ContextTreeTasks(2, 4, max_length=length)),
        "GINC": lt.zoo.ginc(),
        "2 HMMs of 8 states": random_hmms(2, 8, 8),
    }
    for name, language in predicted.items():
        yield f"{name}, `next_log_probs`", language.next_log_probs
    for name in "GINC", "2 HMMs of 8 states":
        yield f"{name}, `smoothed_beliefs`", predicted[name].smoothed_beliefs
    yield "GINC, `most_likely_states`", predicted["GINC"].most_likely_states


if __name__ == "__main__":
    from harness import print_row

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2**16)
    length = parser.parse_args().tokens
    print_row("Work", "Steps on a CPU", "Conditionals", "Steps on an accelerator", "Conditionals")
    for name, call in work(length):
        cells = []
        for backend in "cpu", "gpu":
            with as_on(backend):
                cells += counted(call, length)
        print_row(name, *(f"{cell:,}" for cell in cells))
