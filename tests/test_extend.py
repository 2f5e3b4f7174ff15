"""What users can build on `lt.extend`, each held to a list of all the cases or to a closed form."""

import collections
import dataclasses
import re
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import lmtheory as lt
from lmtheory._storage import saving

from . import oracles
from .families import Rewritten, Urn, assert_close, everyday, laws, same
from .processes import Bandit, Clusters, Controlled, Copier, Edges, FastEdges, Signed, Stumps

ex, slow = lt.extend, pytest.mark.slow
RATES = np.array([[0.2, 0.9], [0.7, 0.0], [0.5, 0.5]])
PRIOR = np.array([0.5, 0.3, 0.2])


def bandit():
    return ex.Reader(Bandit(jnp.asarray(RATES)), PRIOR)


def pulls(seed, shape=(4, 6)):
    rng = np.random.default_rng(seed)
    return rng.integers(2, size=shape), rng.integers(2, size=shape), rng.random(shape) > 0.3


@everyday("budget", [2**29, 1], 2**29)
@given(seed=st.integers(0, 2**32 - 1))
def test_a_bandit_follows_bayes_rule(budget, dtype, seed):
    arms, rewards, mask = pulls(seed)
    reader, chances = bandit().with_execution(memory_budget=budget), RATES.T[arms]
    terms = np.where(rewards[..., None], chances, 1 - chances) ** mask[..., None]
    joint = PRIOR * np.cumprod(np.pad(terms, ((0, 0), (1, 0), (0, 0)), constant_values=1), axis=1)
    weights = joint / joint.sum(axis=2, keepdims=True)
    assert_close(reader.posterior_trajectory(arms, rewards, mask).probs, weights, dtype)
    assert_close(reader.posterior(arms, rewards, mask).probs, weights[:, -1], dtype)
    assert_close(reader.log_prob(arms, rewards, mask), np.log(joint[:, -1].sum(axis=1)), dtype)
    law, log_prob = reader.predict(arms, rewards, mask)
    assert_close(law.probs[..., 1], (weights[:, :-1] * chances).sum(axis=2), dtype)
    assert_close(log_prob, np.diff(np.log(joint.sum(axis=2))), dtype)


def test_a_stream_is_carried_by_a_scan_and_branches():
    reader, (arms, rewards, _) = bandit(), pulls(0, (6,))

    def step(stream, pull):
        return stream.advance(*pull), stream.predict(pull[0]).probs

    end, probs = jax.lax.scan(step, reader.condition(), (arms, rewards))
    assert_close(probs, reader.predict(arms, rewards).law.probs)
    same(end.posterior, reader.posterior(arms, rewards))
    both = end.advance([1, 1], [0, 1])
    assert both.length.tolist() == [7, 7]
    assert_close(np.exp(end.log_prob([[1], [1]], [[0], [1]])), end.predict(1).probs)


def test_steps_that_no_task_explains_are_named_or_marked():
    reader, steps = bandit().with_prior([0, 1, 0]), ([[0, 0, 0], [0, 1, 0]], [[1, 1, 1]] * 2)
    for method in reader.predict, reader.posterior, reader.posterior_trajectory, reader.condition:
        with pytest.raises(lt.ImpossibleEvidence, match=r"step 1 of sequence \[1\]"):
            method(*steps)
    assert_close(reader.predict(*steps, throw=False).log_prob[1], [np.log(0.7), -np.inf, np.nan])
    with pytest.raises(lt.ImpossibleEvidence, match="step 3"):
        reader.condition(steps[0][0], steps[1][0]).advance(1, 1)
    assert np.isneginf(jax.jit(bandit().log_prob)(np.zeros(2, int), np.array([0, 2])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.posterior([0, 1], [0, 2]), "y is 2 at position 1.*from 0 to 1"),
        (lambda x: x.posterior([0, 1], [0, 0.5]), "y is 0.5"),
        (lambda x: x.posterior([0, 1], [0, np.nan]), "y holds nan"),
        (lambda x: x.posterior([0, 2], [0, 1]), "no such arm"),
        (lambda x: x.condition().predict(-1), "no such arm"),
        (lambda x: x.posterior([0, 1, 1], [0, 1]), r"shapes \(2,\) and \(3,\)"),
        (lambda x: x.posterior([0], ["win"]), "real numbers"),
        (lambda x: x.posterior([0, 1], [0, 1], [1, 0]), "mask must be booleans"),
        (lambda x: x.condition().predict([0, 1, 0]), "one law for each of the 3 tasks"),
        (lambda x: x.beliefs([0], [0]), "no hidden states"),
        (lambda x: x.with_prior([0.5, 0.5]), r"prior must have shape \[task=3\]"),
        (lambda _: ex.Reader(lt.zoo.mess3().tasks), "Read it with lt.Language"),
        (lambda x: lt.Language(x.process), "tasks must be a family"),
        (lambda x: ex.Reader([x, x.process]), "must be of type Reader"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(bandit())


class Drift(ex.AbstractProcess):
    """y is the last y times a slope, plus noise."""

    slopes: jax.Array
    num_tasks = property(lambda self: len(self.slopes))

    def initial_state(self):
        return 0.0

    def next_law(self, state, x):
        return ex.Normal(self.slopes * state, 1)

    def after_step(self, state, step):
        return step.y


def drift(**changes):
    return type("Mine", (Drift,), changes)(jnp.array([0.9, -0.5]))


def solved_by(rows):
    solver = dataclasses.dataclass(frozen=True)(
        type("Rows", (ex.AbstractRowsSolver,), {"rows": rows})
    )
    return drift(choose_solver=lambda self, execution: solver(self, execution))


def test_a_variance_broadcasts():
    y = np.array([0.5, 1.0, 0.2])
    expected = norm.logpdf(y[:, None], np.append(0, y[:-1])[:, None] * [0.9, -0.5]).sum(axis=0)
    assert_close(ex.Reader(drift()).log_prob(None, y), np.logaddexp(*expected) - np.log(2))


SLIPS = {
    "kinds of number": lambda: drift(initial_state=lambda self: 0),
    "Mine.after_step must keep": lambda: drift(after_step=lambda *_: None),
    "sum to 2, not 1": lambda: drift(
        initial_state=lambda self: 0, next_law=lambda *_: ex.Categorical(jnp.zeros((2, 2)))
    ),
    "variance of 0": lambda: drift(next_law=lambda self, *_: ex.Normal(self.slopes, -1)),
    "num_tasks": lambda: drift(num_tasks=lambda self: 2),
    "the class Drift itself": lambda: Drift,
    "the class Solver itself": lambda: drift(choose_solver=lambda *_: ex.Solver),
    "must return Solution": lambda: solved_by(lambda *_: ex.Normal(0, 1)),
    r"\[batch, time, task\]": lambda: solved_by(lambda *_: ex.Solution(law=ex.Normal(0, 1))),
    "2 outcomes": lambda: [bandit(), ex.Reader(drift())],
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_in_a_process_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ex.Reader(SLIPS[message]()).posterior([0, 1], [1, 0])


def test_a_language_gives_no_posterior_of_nan():
    class Late(Copier):
        def next_log_probs(self, state):
            return jnp.where(state[1][:, None] > 0, jnp.nan, super().next_log_probs(state))

    language = lt.Language(Late(1, 8))
    for read in language.posterior, language.posterior_trajectory:
        with pytest.raises(ValueError, match="gave NaN"):
            read([0, 1])


LATER_SLIPS = {
    "is NaN": {"next_law": lambda self, state, x: ex.Normal(self.slopes, 1 - 2 * state)},
    "must sum to 1": {
        "initial_state": lambda self: 0,
        "next_law": lambda self, state, x: ex.Categorical(jnp.log(jnp.full((2, 2), 0.5 + state))),
    },
    "beside next_law": {"step_log_probs": lambda self, state, step: -(self.slopes**2)},
}


@slow
@pytest.mark.parametrize("message", LATER_SLIPS)
def test_a_law_that_goes_wrong_after_the_first_step_is_caught(message):
    with pytest.raises(AssertionError, match=message):
        lt.testing.check_process(drift(**LATER_SLIPS[message]), None, np.ones((2, 3)))


def test_no_steps_and_no_sequences():
    reader = bandit()
    assert_close(reader.posterior_trajectory(np.zeros(0, int), []).probs, [PRIOR])
    assert reader.predict(np.zeros((2, 0), int), np.zeros((2, 0))).law.probs.shape == (2, 0, 2)
    assert reader.posterior(*np.zeros((2, 0, 3), int)).probs.shape == (0, 3)


@slow
def test_a_mixture_of_readers_weighs_each_as_one_task():
    other = ex.Reader(Bandit(jnp.array([[0.1, 0.1], [0.9, 0.4]])))
    mixture, steps = ex.Reader([bandit(), other], [0.25, 0.75]), pulls(1)
    rates = jnp.concatenate([x.process.rates for x in mixture.process])
    flat = ex.Reader(Bandit(rates), np.append(0.25 * PRIOR, [0.375] * 2))
    expected = np.add.reduceat(flat.posterior_trajectory(*steps).probs, [0, 3], axis=2)
    assert_close(mixture.posterior_trajectory(*steps).probs, expected)
    assert_close(mixture.condition(*steps).posterior.probs, expected[:, -1])
    same(mixture.predict(*steps), flat.predict(*steps))
    same(
        mixture.condition(*steps).predict([0, 1, 0, 1]),
        flat.condition(*steps).predict([0, 1, 0, 1]),
    )


def controlled(rng):
    tables = laws(rng, 2, 3, zeros=0), laws(rng, 2, 2, 3, 3, zeros=0), rng.normal(size=3)
    return tables, Controlled(*map(jnp.asarray, tables))


@pytest.mark.parametrize("seed", range(3))
def test_a_process_that_states_its_moves_smooths_and_decodes(seed):
    rng = np.random.default_rng(seed)
    (initial, moves, means), process = controlled(rng)
    x, y, mask = rng.integers(2, size=5), rng.normal(size=5), np.arange(5) != seed
    joint = np.zeros((2, *[3] * 5))
    for task, *path in np.ndindex(joint.shape):
        steps = moves[task, x[mask], path[:-1], path[1:]] * norm.pdf(y[mask], means[path[1:]])
        joint[task, *path] = initial[task, path[0]] * steps.prod() / 2
    rows = [joint.sum(axis=tuple({1, 2, 3, 4, 5} - {n + 1})) for n in np.append(0, mask.cumsum())]
    reader = ex.Reader(process)
    assert_close(reader.beliefs(x, y, mask, smoothed=True), np.array(rows) / joint.sum())
    best, shown = reader.most_likely_states(x, y, mask), joint.sum(axis=1)
    assert (int(best.task), *best.states[mask].tolist()) == np.unravel_index(
        shown.argmax(), shown.shape
    )
    assert best.states[seed] == lt.PAD
    assert_close(best.log_prob, np.log(shown.max()))


def test_a_point_mass_outranks_a_density(dtype):
    reader = ex.Reader(Stumps(jnp.arange(3)))
    x, y = [[1, 1, 1], [1, -1, 1], [1, -1, -1]], [0.5, 0.5, 0.5]
    # Coordinate 0 predicts both repeats, and the others meet a new leaf once.
    expected = [[1 / 3] * 3, [1 / 3] * 3, [0.5, 0, 0.5], [1, 0, 0]]
    assert_close(reader.posterior_trajectory(x, y).probs, expected, dtype)
    law, log_prob = reader.predict(x, y)
    assert_close(law.mean, [0, 1 / 3, 0.25], dtype)
    assert_close(log_prob, np.log([norm.pdf(0.5), 2 / 3, 1 / 2]), dtype)
    with pytest.raises(TypeError, match="fix no density"):
        law.log_prob(0.5)


def test_a_state_that_grows_is_never_overrun():
    reader, x, y = ex.Reader(Stumps(jnp.arange(2), room=3)), np.ones((4, 2)), np.ones(4)
    for call in reader.posterior, lambda x, y: reader.condition(x[:3], y[:3]).advance(x[3], y[3]):
        with pytest.raises(ValueError, match=r"4 steps, and these tasks allow 3\. Give Stumps"):
            call(x, y)
    assert np.isneginf(jax.jit(reader.log_prob)(x, y))
    assert np.isfinite(reader.log_prob(x, y, np.arange(4) != 1))


@everyday("budget", [2**29, 1], 1)
def test_an_input_can_be_evidence_too(budget):
    centres, x, y = np.array([[-1.0, 1], [0, 3], [2, -2]]), np.array([0.5, 2.5]), [1, 0]
    reader = ex.Reader(Clusters(jnp.asarray(centres))).with_execution(memory_budget=budget)
    joint = norm.pdf(x[0], centres[:, 1]) @ norm.pdf(x[1], centres)
    found = jax.nn.softmax(reader.predict(x, y).law.log_probs[1])
    assert_close(found, joint / joint.sum())


def edge_tables(rng):
    return laws(rng, 2, 3, zeros=0), laws(rng, 2, 3, 6, zeros=0).reshape(2, 3, 2, 3).swapaxes(1, 2)


def test_a_state_may_have_negative_entries():
    rng = np.random.default_rng(0)
    (initial, edges), basis = edge_tables(rng), rng.normal(size=(3, 3))
    back = np.linalg.inv(basis)
    tables = initial @ basis, back @ edges @ basis, np.tile(back.sum(axis=1), (2, 1))
    assert all((x < 0).any() for x in tables)
    text, law = (0, 1, 1, 0), oracles.edge_hmm(initial, edges)
    expected = [oracles.prediction(law, np.ones(2) / 2, text[:t]) for t in range(5)]
    language = lt.Language(Signed(*map(jnp.asarray, tables)))
    assert_close(np.exp(language.next_log_probs(text)), expected)


WRAPPERS = {
    "bare": lambda x: x,
    "every": lambda x: lt.Delimited(x, every=2),
    "rate": lambda x: lt.Delimited(x, rate=0.3),
    "union": lambda x: lt.UnionTasks(x, lt.DirichletTasks(x.vocab_size, 0, 1.0)),
    "switching": lambda x: lt.SwitchingTasks(x, 0.1),
    "change-point": lambda x: lt.ChangePointTasks(x, [0.2] * 7),
    "delimited-union": lambda x: lt.Delimited(lt.UnionTasks(x, x), rate=0.3),
}


@everyday("wrapper", ["bare", "every", "rate", "union", "delimited-union"], "rate")
@pytest.mark.parametrize("family", [Edges, FastEdges])
def test_a_users_hmm_looks_back_as_ours_does(family, wrapper):
    tables = edge_tables(np.random.default_rng(0))
    ours, theirs = (
        lt.Language(WRAPPERS[wrapper](x))
        for x in (lt.EdgeHMMTasks(*tables), family(*map(jnp.log, tables)))
    )
    texts = np.array(ours.sample(jax.random.key(0), 4, 7).tokens)
    texts[0, 3:] = lt.PAD
    for method in lt.Language.smoothed_beliefs, lt.Language.most_likely_states:
        same(method(theirs, texts), method(ours, texts))


def test_a_users_family_gets_the_program_that_ours_gets():
    tables = edge_tables(np.random.default_rng(0))

    def operations(tasks):
        program = jax.jit(lt.Language(tasks).log_prob).lower(np.zeros((64, 256), int))
        return collections.Counter(re.findall(r"stablehlo\.\w+", program.as_text()))

    ours = lt.EdgeHMMTasks(*tables)
    assert operations(FastEdges(ours.log_initial, ours.log_edges)) == operations(ours)
    assert operations(Edges(ours.log_initial, ours.log_edges)) != operations(ours)


OUTER = WRAPPERS | {
    "rewritten": Rewritten,
    "generated": lambda x: lt.GeneratedTasks(lambda ids: x.subfamily(0 * ids), 2),
    "generated-union": lambda x: lt.UnionTasks(OUTER["generated"](x), Rewritten(x)),
}


@everyday("wrapper", OUTER, "rewritten")
def test_a_state_is_sized_by_the_text_inside_every_wrapper(wrapper):
    unsized = OUTER[wrapper](lt.DirichletTasks(50, 5, 1.0))
    plain = OUTER[wrapper](lt.NGramTasks([np.full(50, 0.02)]))  # No context will come twice.
    texts = lt.Language(unsized).sample(jax.random.key(0), 2, 8).tokens
    for method in lt.Language.log_prob, lt.Language.next_log_probs:
        assert_close(method(lt.Language(unsized), texts), method(lt.Language(plain), texts))


def test_a_users_state_is_sized_by_the_text():
    language = lt.Language(Copier(2, room=2**30))
    assert_close(np.exp(language.log_prob([0, 1, 0, 0])), 0.5 * 0.5 * 0.9 * 0.1)
    program = jax.jit(language.next_log_probs).lower(np.zeros((8, 64), int)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**20
    with pytest.raises(ValueError, match=r"4 tokens, and these tasks allow 3\. Give Copier"):
        lt.Language(Copier(2, room=3)).condition([0, 0, 0]).advance(1)


# A family with a greatest length can be delimited only at fixed places.
@everyday("wrapper", [x for x in WRAPPERS if x not in ("rate", "delimited-union")], "bare")
def test_a_response_takes_no_more_room_than_it_needs(wrapper):
    rooms = set()

    class Watched(Copier):
        def advance(self, state, token):
            rooms.add(self.room)
            return super().advance(state, token)

    language = lt.Language(WRAPPERS[wrapper](Watched(1, 10**5)))
    expected = np.diff(language.log_prob([[0, 1], [0, 1, 1]]))[0]
    assert_close(language.response_log_prob([0, 1], [1]), expected)
    assert_close(language.all_response_log_probs([0, 1], 1)[1], expected)
    assert 0 < max(rooms) < 1000


def test_a_sampled_text_ends_where_the_state_is_full():
    tokens = lt.Language(Copier(1, 4)).sample(jax.random.key(0), 8, 7).tokens
    np.testing.assert_array_equal(tokens >= 0, np.tile(np.arange(7) < 4, (8, 1)))


def doubting_urn(read):
    """Its rows are wrong for a text that starts with 1, and it says so. `read` counts the texts."""

    @dataclasses.dataclass(frozen=True)
    class Careful(ex.Solver):
        def solve(self, request):
            jax.debug.callback(lambda: read.append(len(request.steps.y)))
            return super().solve(request)

    @dataclasses.dataclass(frozen=True)
    class Counting(ex.AbstractRowsSolver):
        def rows(self, request):
            seen = jax.nn.one_hot(request.steps.y, 2)
            counts = (jnp.cumsum(seen, axis=1) - seen)[:, :, None] + self.process.balls[None, None]
            ok = request.steps.y[:, 0] != 1
            log_probs = jax.nn.log_softmax(jnp.where(ok[:, None, None, None], jnp.log(counts), 0))
            return ex.Solution(law=ex.Categorical(log_probs), ok=ok)

        def fallback(self):
            return Careful(self.process, self.execution)

    class Doubting(Urn):
        def choose_solver(self, execution):
            return Counting(self, execution)

    return Doubting(jnp.array([[1.0, 2.0], [5.0, 0.5]]))


@everyday("wrapper", ["bare", "union"], "bare")
@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["known", "traced"])
def test_only_what_a_solver_doubts_is_read_again_and_nothing_is_remembered(wrapper, jit):
    read, texts = [], np.random.default_rng(0).integers(2, size=(256, 16))
    tasks = doubting_urn(read)
    own, plain = (lt.Language(WRAPPERS[wrapper](x)) for x in (tasks, Urn(tasks.balls)))
    predict = jit(own.next_log_probs)
    for doubted, again in ([], 0), ([3, 200], 8), (range(256), 256), ([], 0):
        read.clear()
        texts[:, 0] = np.isin(range(256), doubted)
        assert_close(predict(texts), plain.next_log_probs(texts))
        jax.effects_barrier()
        assert sum(read) == again or (jit is jax.jit and 0 < again <= sum(read))


def test_a_wrapper_that_only_names_a_solver_is_read_by_it():
    read, texts = [], np.ones((2, 4), int)
    inner = doubting_urn(read)

    class Plain(lt.AbstractWrappedTasks):
        def choose_solver(self, execution):
            return ex.Solver(self, execution)

    found = lt.Language(Plain(inner)).next_log_probs(texts)
    jax.effects_barrier()
    assert not read
    assert_close(found, lt.Language(inner).next_log_probs(texts))
    jax.effects_barrier()
    assert read


@slow
def test_optional_methods_that_change_the_law_are_caught():
    @dataclasses.dataclass(frozen=True)
    class Blind(ex.AbstractRowsSolver):
        """It lets a masked step count."""

        def rows(self, request):
            steps = request.steps._replace(mask=jnp.ones_like(request.steps.mask))
            _, _, law = self.along(steps, lambda sums, states, law: law)
            found = jax.tree.map(
                lambda x: x.swapaxes(0, 1), self.at_each_step(self.process.step_log_probs, steps)
            )
            return ex.Solution(law=law, log_probs=ex.RunningSum.of(found))

    class Hasty(Controlled):
        def choose_solver(self, execution):
            return Blind(self, execution)

    class Muddled(Controlled):
        def hidden_moves(self, state, step):
            return super().hidden_moves(state, step).mT

        def _joint(self, state, step):
            return jnp.einsum("ki,kji->kj", state, jnp.exp(self.hidden_moves(state, step)))

    class Shuffled(Bandit):
        def subfamily(self, indices):
            return Shuffled(self.rates[::-1][indices])

    rng = np.random.default_rng(0)
    (tables, process), (arms, rewards, _) = controlled(rng), pulls(0)
    lt.testing.check_process(process, arms, rng.normal(size=arms.shape))
    lt.testing.check_process(bandit().process, arms, rewards)
    for wrong, message in (
        (Hasty(*map(jnp.asarray, tables)), "choose_solver"),
        (Muddled(*map(jnp.asarray, tables)), "hidden_moves"),
        (Shuffled(jnp.asarray(RATES)), "subfamily"),
    ):
        with pytest.raises(AssertionError, match=message):
            lt.testing.check_process(wrong, arms, rewards)


@slow
def test_moves_that_do_not_give_the_beliefs_are_caught():
    class Backwards(Edges):
        def hidden_moves(self, state, step):
            return self.log_edges[:, step.y].mT

    tables = list(map(jnp.log, edge_tables(np.random.default_rng(0))))
    lt.testing.check_tasks(FastEdges(*tables))
    with pytest.raises(AssertionError, match="hidden_moves must lead"):
        lt.testing.check_tasks(Backwards(*tables))


@pytest.fixture
def formats():
    """What a test registers is forgotten after it."""
    lt.load  # noqa: B018  It registers the built-in kinds, which must stay.
    before = set(saving.FORMATS)
    yield saving.FORMATS
    for kind in set(saving.FORMATS) - before:
        del saving.FORMATS[kind]


def test_a_registered_class_is_saved(formats, tmp_path):
    path, steps = tmp_path / "file", pulls(0)
    with pytest.raises(TypeError, match=r"lt\.extend\.saved_as"):
        lt.save(bandit(), path)
    ex.saved_as("bandit", arrays=["rates"])(Bandit)
    ex.saved_as("urn", arrays=["balls"])(Urn)
    mixture = ex.Reader([bandit(), bandit().with_prior([0, 0, 1])], [0.1, 0.9])
    lt.save(mixture, path)
    same(lt.load(path).posterior(*steps), mixture.posterior(*steps))
    language = lt.Language(lt.Delimited(Urn(jnp.ones((2, 3))), every=2))
    lt.save(language, path)
    assert eqx.tree_equal(lt.load(path), language)
    del formats["urn"]
    with pytest.raises(ValueError, match=r"'urn' is unknown.*import the class"):
        lt.load(path)


def test_saving_never_loses_a_field(formats, tmp_path):
    ex.saved_as("stumps", arrays=["coordinates"])(Stumps)
    with pytest.raises(ValueError, match="List every field"):
        lt.save(Stumps(jnp.arange(2), room=3), tmp_path / "file")
    ex.saved_as("stumps", arrays=["coordinates"], settings=["room"])(Stumps)
    lt.save(Stumps(jnp.arange(2), room=3), tmp_path / "file")
    assert lt.load(tmp_path / "file").room == 3
    with pytest.raises(ValueError, match="'hmm' belongs to"):
        ex.saved_as("hmm")(Stumps)


@slow
def test_a_union_is_tiled_by_its_tasks():
    pool = lt.zoo.markov_pool(100_000, 4).tasks
    parts = pool, lt.DirichletTasks(4, 1, 1.0), pool
    for tasks in lt.UnionTasks(*parts), lt.Delimited(lt.UnionTasks(*parts), rate=0.1):
        language = lt.Language(tasks).with_execution(memory_budget=2**25)
        program = jax.jit(language.next_log_probs).lower(np.zeros((1, 256), int)).compile()
        assert program.memory_analysis().temp_size_in_bytes <= 2**25 + 16 * tasks.num_tasks


def test_a_union_ends_where_its_shortest_part_does():
    table = lt.TableTasks([[[0.5, 0.5]], [[[1, 0], [0.5, 0.5]]]])
    language = lt.Language(lt.UnionTasks(lt.NGramTasks([[0.25, 0.75]]), table))
    assert np.isneginf(language.next_log_probs([1, 1])[-1]).all()
    assert np.isneginf(language.task_log_likelihoods([1, 1, 1])).all()
    stream = language.condition([1])
    assert np.isneginf(stream.advance(0).log_probs).all()
    assert np.isneginf(stream.response_log_prob([0, 0]))
    assert np.isneginf(stream.all_response_log_probs(2)).all()


@pytest.mark.parametrize("states", [3, 8])
def test_an_hmm_posterior_is_few_calls_deep(states):
    rng, deepest = np.random.default_rng(0), []
    tables = laws(rng, 2, states), laws(rng, 2, states, states), laws(rng, 2, states, 3, zeros=0)
    language, root = lt.Language(lt.HMMTasks(*tables)), lt.__path__[0]

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(root):
            stack = []
            while frame:
                stack += [frame.f_code.co_name] * frame.f_code.co_filename.startswith(root)
                frame = frame.f_back
            deepest[:] = max(deepest, stack, key=len)

    jax.clear_caches()
    sys.setprofile(watch)
    try:
        language.posterior([0, 1, 2] * 9, throw=False)
    finally:
        sys.setprofile(None)
    assert "solve" in deepest
    assert len(deepest) <= 22, deepest[::-1]


class _Scaled(lt.extend.AbstractProcess):
    slopes: jax.Array
    num_tasks = 2

    def initial_state(self):
        return None

    def next_law(self, state, x):
        return lt.extend.Normal(self.slopes - x, 1.0)

    def after_step(self, state, step):
        return None


def test_a_law_that_cannot_be_traced_is_named_with_the_likely_cause():
    with pytest.raises(TypeError, match="x is None"):
        lt.extend.Reader(_Scaled(jnp.zeros(2))).posterior(None, [1.0])
    with pytest.raises(TypeError, match=r"_Scaled\.next_law runs under jit"):
        lt.extend.Reader(_Scaled([0.0, 1.0])).posterior([1.0], [1.0])
