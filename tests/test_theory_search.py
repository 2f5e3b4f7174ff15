"""The counterexample search, its recheck in mpmath, and `lmtheory verify`."""

import json
import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax

import lmtheory as lt
from lmtheory.theory import _bounds, _certificates
from lmtheory.theory._conjectures.precise import Machine
from lmtheory.theory._conjectures.traced import Tape, counted, search_trials
from lmtheory.theory._statements import ambiguity, pretraining, prompts, reasoning, small_worlds

from .families import assert_close, everyday
from .test_cli import invoke

slow = pytest.mark.slow
X = np.array([[0.3, -1.2, 2.0], [0.3, 0.7, 0.1]])

FUNCTIONS = {
    "elementary": lambda x: jnp.tanh(x) ** 3 / jnp.sqrt(jnp.abs(x)) + jax.nn.sigmoid(x) % 0.3,
    "edges": lambda x: jnp.stack([jnp.log(x - 0.3), 1 / (x - 0.3), (x - 0.3) ** -2, x**0.5]),
    "masks": lambda x: jnp.where(jnp.isfinite(jnp.log(x)) & (x > 0.2), x, -jnp.inf).max(axis=0),
    "extremes": lambda x: (
        [
            f(y, z)
            for f in (jnp.maximum, jnp.minimum)
            for y, z in ((jnp.log(x), x), (x, jnp.log(x)))
        ],
        (jnp.log(x).min(axis=1), jnp.log(x).max(), x.min(), jnp.concatenate([x, -x], axis=1)),
    ),
    "softmax": lambda x: jax.nn.log_softmax(x) + jnp.logaddexp(x, 1.0) + jax.nn.relu(x),
    "products": lambda x: jnp.einsum("ab,cb,ac->ca", x, x, x @ x.T) * x.prod() + jnp.vdot(x, x),
    "order": lambda x: (jnp.sort(x), jnp.argsort(x), lax.top_k(x, 2), x.argmin(), x.clip(0, 1)),
    "moves": lambda x: (jnp.pad(x.T[::-1, 1:], 1), jnp.tile(x, 2), jnp.split(x, 3, axis=1)),
    "indices": lambda x: x.at[:, jnp.array([2, 7])].get(mode="fill", fill_value=5.0)[x.argmin()],
    "updates": lambda x: x.at[0, jnp.array([1, 1, 9])].add(x[1]).at[1, 0].set(x.sum()),
    "sums": lambda x: (x.cumsum(1), lax.cumprod(x, 1, reverse=True), lax.cumlogsumexp(x, 1)),
    "scan": lambda x: lax.scan(lambda c, y: (c * y + x[0, 0], c), x[:, 0], x.T, reverse=True),
    "loops": lambda x: lax.while_loop(lambda c: c < x[0, 2], lambda c: c + x[0, 0], x[1, 2]),
    "branches": lambda x: lax.cond(x.sum() > 0, jax.checkpoint(jnp.cos), jnp.sin, x),
    "casts": lambda x: (x.astype(int).astype(float), x.astype(bool), jnp.floor(x), jnp.sign(x)),
    "special": lambda x: jax.scipy.special.gammaln(x) + jax.scipy.special.xlogy(x, x**2),
    "library": lambda x: lt.Language(lt.NGramTasks(jax.nn.softmax(x), order=0)).posterior(
        jnp.array([0, 2, 2])
    ),
}


@everyday("name", FUNCTIONS, "edges", "scan")
def test_mpmath_agrees_with_jax(name):
    machine, function = Machine(40), FUNCTIONS[name]
    jaxpr = jax.make_jaxpr(function)(X)
    assert not machine.unsupported(jaxpr)
    results = machine.run(jaxpr, machine.exactly(X))
    for ours, theirs in zip(results, jax.tree.leaves(jax.jit(function)(X)), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours.astype(float), np.float64(theirs), rtol=1e-12)


def test_mpmath_keeps_what_float64_loses():
    machine = Machine(60)
    jaxpr = jax.make_jaxpr(lambda x: jnp.log(jnp.exp(x).max() + 1) * 2.0**80)(X)
    (result,) = machine.run(jaxpr, machine.exactly(X - 100))
    with mpmath.workdps(60):
        assert abs(mpmath.mpf(result.item()) / (mpmath.exp(-98) * 2**80) - 1) < 1e-15


def test_climbing_finds_what_sampling_misses():
    def inequality(x):
        return 1e-3, jnp.sum((x - 0.7) ** 2)

    sampled, climbed = (
        lt.theory.search(lambda draw: draw.uniform(0, 1, 12), inequality, steps=steps)
        for steps in (0, 150)
    )
    assert (sampled.violated, climbed.violated, climbed.cases) == (False, True, 4096)
    assert_close(climbed.right, np.sum((climbed.case - 0.7) ** 2))


@slow
@pytest.mark.parametrize(
    "inequality",
    [
        lambda p: (jnp.abs(p.sum() - 1), 0.0),
        lambda p: (jnp.abs(jnp.log(2 * p) - math.log(2) - jnp.log(p)), 0.0),
        lambda p: (jnp.abs(p * (1 / 3) * 3 - p), 0.0),
        lambda p: (1 - (1 - p * 2.0**-70), p * 2.0**-70),
        lambda p: (p * 2.0**-70, jnp.log(1 + p * 2.0**-69)),
    ],
)
def test_rounding_is_not_a_violation(inequality):
    found = lt.theory.search(lambda draw: draw.law(3), inequality, cases=256, steps=20)
    assert not found.violated
    assert found.ratio <= 1


@slow
def test_true_violations_of_any_size_and_hypotheses():
    def search(inequality, generate=lambda draw: draw.law(3)):
        return lt.theory.search(generate, inequality, cases=512, steps=20)

    assert search(lambda p: (p[0] * 1e-200, p[1] * 1e-200)).violated
    assert search(lambda p: (p.sum() * (1 + 2.0**-40), 1.0)).violated
    assert search(lambda p: (-p[0], -0.5)).violated
    guarded = search(lambda p: (p[0], jnp.where(p[1] > 0.5, 0.5, jnp.inf)))
    assert not guarded.violated
    assert 0 < guarded.cases < 512
    assert guarded.case[1] > 0.5
    assert search(lambda p: (jnp.log(p[0] - 0.3), 0.0)).undefined > 0
    whole = search(lambda n: (n**2, 2.0 ** n.astype(float)), lambda draw: draw.integers(0, 20))
    assert (whole.violated, whole.case, whole.climbed) == (True, 3, False)
    looped = search(lambda p: (lax.while_loop(lambda x: x < 1, lambda x: x + p.max(), 0.0), 1.5))
    assert (looped.violated, looped.climbed) == (True, False)
    for error, message, inequality in [
        (TypeError, "not a comparison", lambda p: p[0] < p[1]),
        (ValueError, "nothing was tried", lambda p: (p[0], jnp.inf)),
    ]:
        with pytest.raises(error, match=message):
            search(inequality)
    no_rule = search(lambda p: (jnp.linalg.eigvalsh(jnp.diag(p))[0], 0.3))
    assert (no_rule.violated, no_rule.traced) == (True, False)


@slow
@pytest.mark.parametrize(
    ("name", "violated"),
    [("52", True), ("32 corrected", False), ("52 corrected", False)],
)
def test_the_search_is_unaided(name, violated):
    found = lt.theory.search(
        small_worlds.generate, lambda x: reasoning.inequalities(x)[name], seed=5
    )
    assert found.violated == violated
    assert found.ratio > 0.9


class Tabled(lt.AbstractTasks):
    """A small world's laws as a family. The delimiter is token 2."""

    log_laws: jax.Array
    num_tasks, vocab_size = 3, 3

    def initial_state(self):
        return jnp.zeros(3, jnp.int32), jnp.full(3, 2, jnp.int32)

    def next_log_probs(self, state):
        laws = self.log_laws[state[0][0], :, state[1][0]]
        return jnp.pad(laws, ((0, 0), (0, 1)), constant_values=-jnp.inf)

    def advance(self, state, token):
        return jnp.where(token == 2, 1, state[0]), jnp.full(3, token, jnp.int32)


@slow
def test_small_worlds_agree_with_the_checks():
    reals, integers = counted(small_worlds.generate).sample(0, 60)
    cases = jax.vmap(lambda *noise: small_worlds.generate(Tape(noise).draw()))(reals, integers)
    sides = jax.device_get(jax.jit(jax.vmap(reasoning.inequalities))(cases))
    compared, with_zeros = set(), 0
    for i in range(len(reals)):
        case = jax.tree.map(lambda leaf, i=i: np.asarray(leaf[i]), cases)
        prior = lt.paths.Codebook(small_worlds.PATHS, np.exp(case.log_path_prior))
        world, moved = (
            lt.paths.World(
                lt.Language(Tabled(jnp.asarray(laws)), np.exp(case.log_task_prior), delimiter=2),
                prior,
                query_step=0 if case.tied else None,
            )
            for laws in (case.log_laws, case.log_shifted)
        )
        *shown, last = [(x[: int(case.asked)], *x[1:]) for x in case.examples]
        prompt = lt.Prompt(shown[: case.shown.sum()], last[0])
        if not prompt.demonstrations:  # The checks' phi is then over shorter texts.
            continue
        if sides["31"][1][i] == math.inf:
            with pytest.raises(lt.ImpossibleEvidence):
                lt.theory.check_compositional_shift(world, prompt)
            continue
        with_zeros += np.isneginf(case.log_laws).any()
        stationary = lt.paths.Stationary(np.exp(case.log_task_prior), 3)
        before = lt.paths.World(world.language, stationary, query_step=0 if case.tied else None)
        for name, check in {
            "26": lt.theory.check_cot(world, prompt),
            "31": lt.theory.check_compositional_shift(world, prompt),
            "32": lt.theory.check_path_inference(world, prompt),
            "52": lt.theory.check_evidence_shift(moved, prompt, pretraining=before),
        }.items():
            # The printed forms of 26 and 32 are held to exact fractions, in test_witnesses.py.
            ours = [check.error, check.printed_bound] * (name in sides)
            ours += [check.total_variation, check.bound]
            theirs = [x[i] for x in (*sides.get(name, ()), *sides[f"{name} corrected"])]
            np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-11, err_msg=f"{name}, {i}")
            compared |= {name} if check.bound < 1 else set()
    assert compared == {"26", "31", "32", "52"}
    assert with_zeros > 5


def weakened(function, field):
    def halved(*args, **options):
        result = function(*args, **options)
        return result._replace(**{field: jax.tree.map(lambda x: x - 0.7, getattr(result, field))})

    return halved


@slow
def test_a_weakened_bound_turns_holds_into_false(monkeypatch):
    entropy = ambiguity.entropy_bound
    monkeypatch.setattr(ambiguity, "entropy_bound", lambda posterior: 0.95 * entropy(posterior))
    monkeypatch.setattr(pretraining, "response_bound", lambda error, length: error * (length - 1))
    result = invoke("verify", "--json", "--only", "proposition-8", "--only", "jiao/corollary-11")
    assert result.exit_code == 0
    for record in json.loads(result.stdout):
        assert record["verdict"] == "false"
        assert record["witness"]["error"] > record["witness"]["bound"]

    monkeypatch.setattr(_bounds, "in_context", weakened(_bounds.in_context, "bounds"))
    mixture = _certificates.mixture
    monkeypatch.setattr(_certificates, "mixture", lambda *args: 0.95 * mixture(*args))
    found = prompts.run(0)
    assert found["jiao/theorem-17"].verdict == found["lmtheory/certificate"].verdict == "false"
    result = invoke("verify", "--only", "theorem-17")
    assert result.exit_code == 1
    assert "VIOLATED" in result.stdout


@slow
def test_a_weakened_certificate_of_two_readers_is_caught(monkeypatch):
    both = _certificates.two_mixtures
    monkeypatch.setattr(_certificates, "two_mixtures", lambda *args: 0.95 * both(*args))
    found = lt.theory.search(
        small_worlds.generate, lambda x: reasoning.inequalities(x)["certificate"], steps=0
    )
    assert found.violated


@slow
@pytest.mark.exhaustive  # The test of the report checks the same of seed 0.
def test_the_whole_verification():
    command = [sys.executable, "-m", "lmtheory", "verify", "--json", "--seed", "3"]
    records = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    check_verdicts(records)
    assert all((x["witness"] is None) == (x["verdict"] == "holds") for x in records)


def check_verdicts(records):
    verdicts = {}
    for record in records:
        verdicts.setdefault(record["verdict"], []).append(record["id"].removeprefix("jiao/"))
        assert int(record["cases"]) > (20 if record["id"] == "jiao/lemma-50" else 50)
        assert ("break" in record["note"]) == (record["verdict"] in ("ambiguous", "false"))
    assert len(verdicts.pop("holds")) == 25
    assert verdicts == {
        "ambiguous": [
            "proposition-6",
            "lemma-49",
            "snoeck/lemma-5",
            "snoeck/theorem-4",
        ],
        "vacuous": ["theorem-10"],
        "false": ["theorem-26", "lemma-32", "lemma-33", "section-f21", "theorem-42", "lemma-52"],
    }


def test_a_trial_with_no_cases_or_no_power_says_so(monkeypatch):
    Trial, Evidence = lt.theory._trial.Trial, lt.theory._trial.Evidence
    broken, strong = Trial.of([2.0], 1.0), Trial.of([0.6], 1.0, {"halved": ([0.6], 0.5)})
    weak, empty = Trial.of([0.4], 1.0, {"halved": ([0.4], 0.5)}), Trial.of([], 1.0)
    outcomes = [x.outcome for x in (broken, strong, weak, empty, Trial.of([0.9], 1.0))]
    assert outcomes == ["violated", "holds", "untested", "untested", "untested"]
    assert Trial.merge(weak, strong).outcome == "holds"

    def shown(*trials):
        found = Evidence(trials, weak, "ab"[: len(trials)])
        monkeypatch.setitem(lt.theory._verify._STATEMENTS, "jiao/lemma-30", ("", lambda _: found))
        (record,) = json.loads(invoke("verify", "--json", "--only", "lemma-30").stdout)
        return record

    assert [shown(broken, x)["verdict"] for x in (broken, strong)] == ["false", "ambiguous"]
    record = shown(broken, empty)
    assert (record["verdict"], record["witness"]["unbroken"]) == ("untested", [])
    assert "“b” has no cases" in record["note"]
    assert "“corrected” has no power: it passes “halved”" in record["note"]
    assert record["corrected"]["mutants"] == [{"change": "halved", "caught": False}]
    assert shown(weak)["verdict"] == "untested"
    assert "untested, 0.4" in invoke("verify", "--only", "lemma-30").stdout


@slow
def test_a_mutant_meets_only_the_cases_of_its_statement():
    def inequalities(x):
        return {
            "x": (x, 1.0),
            "x: lower": (x, 0.99),
            "x: equal": (x, x),
            "x: higher": (x, 1.1),
            "y": (x, jnp.inf),
        }

    found = search_trials(lambda draw: draw.uniform(), inequalities, 8, 100, 0)
    assert dict(found["x"].mutants) == {"lower": True, "equal": False, "higher": False}
    assert (found["y"].cases, found["y"].outcome) == (0, "untested")


def test_an_unknown_statement_gets_one_line():
    result = invoke("verify", "--only", "lemma-23")
    assert result.exit_code == 2
    assert "Unknown statement 'lemma-23'" in result.stderr


@slow
def test_sides_with_no_sign_in_common_are_climbed():
    def gap(x):
        return jnp.sum((x - 0.7) ** 2) - 1e-3

    for inequality in lambda x: (-gap(x), 0.0), lambda x: (0.0, gap(x)):
        found = lt.theory.search(lambda draw: draw.uniform(0, 1, 12), inequality, cases=256)
        assert found.violated
    found = lt.theory.search(lambda draw: draw.uniform(), lambda x: (x - 2, 0.0), cases=256)
    assert (found.violated, found.left) == (False, pytest.approx(-1, abs=1e-3))


@slow
def test_rounding_neither_jumps_nor_hides_another_entry():
    def search(inequality):
        return lt.theory.search(
            lambda draw: draw.law((64, 3), positive=True), inequality, cases=64, steps=0
        )

    def jumps(p):
        one = p.sum(axis=1)
        return jnp.stack([jnp.ceil(one), 2 - jnp.floor(one), jnp.where(one == 1, 1.0, 2.0)]), 1.0

    def large(p):
        return jnp.abs(jnp.exp(40 + p[0]) - math.exp(40) * jnp.exp(p[0])), 0.0

    def single(p):
        return jnp.abs(jnp.sum(jnp.float32(p[0, 0] > 0) * np.array([0.1, 0.2, 0.7], "f4")) - 1), 0.0

    assert [search(x).violated for x in (jumps, large, single)] == [False] * 3
    found = search(
        lambda p: (jnp.append(jnp.abs(p.sum(axis=1) - 1), p[0, 0]), np.append(np.zeros(64), 0.5))
    )
    assert (found.violated, found.right) == (True, 0.5)


def test_a_case_that_cannot_be_tried_is_refused():
    with pytest.raises(ValueError, match="int32"):
        lt.theory.search(lambda draw: draw.integers(0, 2**40), lambda n: (n, n))
    with pytest.raises(ValueError, match="empty"):
        lt.theory.search(lambda draw: draw.law(2), lambda p: (p[:0], 1.0))
