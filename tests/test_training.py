"""Training, resuming and saving. Most tests share one tiny model, and so one compiled step."""

import csv
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lmtheory as lt
from lmtheory._numerics.logspace import with_x64
from lmtheory._storage import container
from lmtheory.nn._training.identity import Identity
from lmtheory.nn._training.optimizer import Recipe, trial_updates
from lmtheory.nn._training.run import Run

from .families import assert_close, exhaustive
from .test_cli import invoke

KEY = jax.random.key(1)
ADAM, SGD = optax.adam(0.02), optax.sgd(1.0)
DATA = Path(__file__).parent / "data"


def tiny(seed=0, **options):
    return lt.nn.Transformer(3, 4, width=8, depth=1, heads=2, key=jax.random.key(seed), **options)


def train(model=None, data=None, **options):
    options = {"steps": 60, "key": KEY, "optimizer": ADAM, "progress": False} | options
    data = lt.zoo.markov_pool(2, 3) if data is None else data
    return lt.nn.train(tiny() if model is None else model, data, **options)


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def assert_same_run(a, b):
    assert_same(*({k: x for k, x in vars(run).items() if k != "settings"} for run in (a, b)))


class Table(eqx.Module):
    """A user's own model: a law for each position, whatever the tokens."""

    logits: jax.Array

    def next_log_probs(self, tokens):
        rows = jax.nn.log_softmax(self.logits[: tokens.shape[-1] + 1])
        return jnp.broadcast_to(rows, (*tokens.shape[:-1], *rows.shape))


def test_training_approaches_the_bayes_reader_and_records_it(capsys):
    run = train(snapshots=4, records=3, progress=True)
    assert run.history["step"].tolist() == [0, 1, 4, 15, 20, 40, 60]
    assert list(run.snapshots) == [1, 4, 15, 60]
    assert_same(run.snapshots[60], run.model)
    exact = [lt.exact_error(lt.zoo.markov_pool(2, 3), x, 4).kl for x in (tiny(), run.model)]
    assert exact[1] < exact[0] / 4
    np.testing.assert_allclose(run.history["kl"][[0, -1]], exact, rtol=0.1)  # 512 documents.
    chex.assert_shape(run.losses, (60,))
    assert f"step 60 of 60: loss {run.history['loss'][-1]:.4g}, KL" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 1001, 8192])
def test_a_step_on_a_corpus_is_the_gradient_of_equation_3(copies):
    """A large batch is run in two halves, or in chunks, and must give the same."""
    model, corpus = tiny(dtype=jnp.float64), [[0, 1, 2, 2, 1], [2, 0], [1]]

    def equation_3(model):
        scores = [model.next_log_probs(d[:-1])[np.arange(len(d)), np.array(d)] for d in corpus]
        return -jnp.concatenate(scores).sum() / (3 * 5)

    value, grads = eqx.filter_value_and_grad(equation_3)(model)
    run = train(model, corpus * copies, steps=1, optimizer=SGD, batch_size=3 * copies)
    for after, before, grad in zip(*map(jax.tree.leaves, (run.model, model, grads)), strict=True):
        assert_close(after, before - grad)
    if copies == 1:  # A record reads only some documents of a large corpus.
        assert_close(run.history["loss"][0], value * 15 / 8)
    assert_close(run.losses, np.float32([value * 15 / 8]))


@pytest.mark.slow
@pytest.mark.parametrize(("targets", "tolerance"), [("exact", 1e-4), ("sampled", 0.02)])
def test_both_targets_teach_rows_0_to_n_and_skip_what_follows_eos(targets, tolerance):
    law = np.array([0.6, 0.3, 0.1])
    language = lt.Language(lt.NGramTasks(law[None], order=0), eos=2)
    optimizer = optax.sgd(optax.linear_schedule(5.0, 0.0, 300))
    options = {"length": 2, "targets": targets, "optimizer": optimizer, "steps": 300}
    learnt = jax.nn.softmax(train(Table(jnp.zeros((4, 3))), language, **options).model.logits)
    np.testing.assert_allclose(learnt, [law, law, law, [1 / 3] * 3], atol=tolerance)


def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path, monkeypatch):
    path, advance = tmp_path / "new" / "run.safetensors", Run.advance

    def interrupt(self, stop):
        if self.step > 20:
            raise KeyboardInterrupt
        return advance(self, stop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Run, "advance", interrupt)
        train(checkpoint=path, checkpoint_every=7, snapshots=3)
    assert lt.load(path).step == 21
    whole = train(snapshots=3)
    assert_same_run(train(checkpoint=path, snapshots=3), whole)
    assert_same_run(lt.load(path), whole)
    assert_same_run(train(checkpoint=path, snapshots=3), whole)


@pytest.mark.slow
def test_the_checkpoint_of_another_run_is_refused_and_kept(tmp_path):
    path = tmp_path / "run"
    train(checkpoint=path)
    saved = path.read_bytes()
    for change, message in [
        ({"steps": 61}, "steps = 60, not 61"),
        ({"model": tiny(1)}, "another model"),
        ({"data": lt.zoo.markov_pool(2, 3, seed=1)}, "another language"),
        ({"model": tiny(positions="paper")}, "another model"),
        ({"records": 3}, "records = 10, not 3"),
        ({"key": jax.random.key(2)}, "another key"),
        ({"optimizer": optax.sgd(0.1, momentum=0.9)}, "another optimizer"),
        ({"optimizer": optax.adam(0.03)}, "another optimizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(checkpoint=path, **change)
    assert path.read_bytes() == saved
    lt.save(tiny(), path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        train(checkpoint=path)


@pytest.mark.slow
def test_a_loss_that_turns_nan_stops_the_run_and_keeps_the_last_good_state(tmp_path):
    optimizer = optax.sgd(lambda step: jnp.where(step == 25, jnp.nan, 0.1))
    with pytest.raises(lt.nn.TrainingDiverged, match=r"nan at step 27.*at step 24") as caught:
        train(optimizer=optimizer, checkpoint=tmp_path / "run", checkpoint_every=10)
    kept = lt.load(tmp_path / "run")
    assert_same_run(kept, caught.value.training)
    assert np.isfinite(kept.model.next_log_probs([0, 1])).all()
    with pytest.raises(lt.nn.TrainingDiverged, match="weight was no longer finite after step 26"):
        train(optimizer=optimizer, steps=26)


@pytest.mark.slow
def test_finite_weights_that_predict_nan_are_not_kept(tmp_path):
    optimizer = optax.sgd(lambda step: jnp.where(step == 2, 1e30, 0.1))
    options = {"optimizer": optimizer, "checkpoint": tmp_path / "run", "checkpoint_every": 1}
    with pytest.raises(lt.nn.TrainingDiverged, match="holds the run at step 2"):
        train(tiny(variant="paper"), steps=3, **options)
    assert np.isfinite(lt.load(tmp_path / "run").model.next_log_probs([0, 1])).all()


def same_part(one, other):
    first, second = (Identity({}, {"data": x}, int, dict, True) for x in (one, other))
    return first.difference(second.settings, {}) is None


def test_settings_outside_the_arrays_tell_runs_apart():
    def heads(number):
        return lt.nn.Transformer(3, 4, width=8, depth=1, heads=number, key=KEY)

    def every(number):
        return lt.Language(lt.Delimited(lt.NGramTasks([[0.5, 0.5]]), every=number))

    def decay(rate):
        optimizer = optax.adam(optax.piecewise_constant_schedule(0.01, {10: rate}))
        return trial_updates(Recipe.of(optimizer, jnp.zeros(2)), jnp.zeros(2), jnp.int32(20))

    for make in heads, every, decay:
        assert same_part(make(2), make(2))
        assert not same_part(make(2), make(4))


def test_many_zeros_do_not_hide_a_changed_probability():
    def table(*log_probs):
        return np.r_[log_probs, np.full(10**5, -np.inf)]

    assert same_part(table(-0.7, -0.7), table(-0.7, -0.7 + 1e-8))
    assert not same_part(table(-0.7, -0.7), table(-0.65, -0.75))
    assert not same_part(table(0.0, -np.inf), table(-np.inf, 0.0))


@pytest.mark.slow
def test_a_run_saved_without_x64_opens_with_it(tmp_path):
    with with_x64(False):
        first = train(optimizer=None, steps=4, checkpoint=tmp_path / "run", model=(model := tiny()))
    again = train(model, optimizer=None, steps=4, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(again.model.embedding, first.model.embedding)


@pytest.mark.slow
def test_several_seeds_equal_their_own_runs_and_resume(tmp_path):
    models, keys = [tiny(seed, dtype=jnp.float64) for seed in range(2)], jax.random.split(KEY)
    options = {"steps": 10, "targets": "exact", "snapshots": 2, "optimizer": None}
    together = train(models, key=keys, checkpoint=tmp_path / "run", **options)
    for index, (model, key) in enumerate(zip(models, keys, strict=True)):
        alone = train(model, key=key, **options)
        assert_close(together.history["kl"][together.history["run"] == index], alone.history["kl"])
        assert_close(together.model[index].embedding, alone.model.embedding)
    assert_same_run(lt.load(tmp_path / "run"), together)
    assert_same_run(train(models, key=keys, checkpoint=tmp_path / "run", **options), together)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.chain(optax.add_noise(1e-6, 0.5, key=0), optax.adam(0.1, mu_dtype=jnp.bfloat16)),
        optax.MultiSteps(optax.adam(0.1), 2),
    ],
    ids=["line search", "keys and bfloat16", "accumulation"],
)
def test_other_optimisers_and_a_model_of_ones_own(optimizer, tmp_path):
    options = {"optimizer": optimizer, "checkpoint": tmp_path / "run"}
    run = train(Table(jnp.zeros((2, 3))), [[0, 1], [0, 2]], **options)
    assert run.history["loss"][-1] < np.log(2) / 2 + 0.05
    assert_same_run(train(Table(jnp.zeros((2, 3))), [[0, 1], [0, 2]], **options), run)
    with pytest.raises(ValueError, match="Pass that model to train"):
        lt.load(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(("targets", "goal"), [("exact", 0.01), exhaustive("sampled", 0.04)])
@pytest.mark.heavy
def test_the_defaults_learn_eight_chains(targets, goal):
    language = lt.zoo.markov_pool(8, 8)
    model = lt.nn.Transformer(8, 32, width=64, depth=2, heads=4, key=jax.random.key(0))
    run = lt.nn.train(model, language, length=32, steps=2000, key=KEY, targets=targets)
    assert (
        lt.kl(language, run.model, language.sample(jax.random.key(9), 1024, 32).tokens).mean()
        < goal
    )


def test_models_save_and_load_bit_for_bit(tmp_path):
    path = tmp_path / "model"
    for options in {}, {"positions": "learned"}, {"variant": "paper", "dtype": jnp.float64}:
        lt.save(tiny(**options), path)
        assert_same(lt.load(path), tiny(**options))
    with with_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        lt.load(path)
    description, tensors = container.read(path)
    container.write(path, description, tensors | {"embedding": tensors["embedding"].T})
    with pytest.raises(ValueError, match=r"embedding is float64\[8, 4\]"):
        lt.load(path)


def test_a_bad_checkpoint_is_kept_and_the_way_on_is_named(tmp_path):
    path = tmp_path / "checkpoint"
    train(checkpoint=path)
    whole, (description, tensors) = path.read_bytes(), container.read(path)
    for spoil, cause in [
        (lambda: path.write_bytes(whole[:-9]), "cut off or damaged"),
        (lambda: path.write_text("my own notes"), r"not written by lt\.save"),
        (lambda: container.write(path, {"kind": "training"}, tensors), "'settings' is missing"),
        (lambda: container.write(path, description | {"settings": 3}, tensors), "not hold a valid"),
        (lambda: container.write(path, description, {}), "not hold a valid"),
    ]:
        spoil()
        before = path.read_bytes()
        with pytest.raises(ValueError, match=f"{cause}.* left as it is. To start a new") as error:
            train(checkpoint=path)
        assert ".toml" not in str(error.value)
        assert path.read_bytes() == before


def test_a_run_saved_in_format_version_1_still_opens():
    run = lt.load(DATA / "training-v1.safetensors")
    assert (run.step, list(run.snapshots)) == (60, [1, 60])
    assert lt.exact_error(lt.zoo.markov_pool(2, 3), run.model, 4).kl < run.history["kl"][0] / 4


def test_mistakes_are_explained():
    for options, error, message in [
        ({"length": 5}, ValueError, "read 5 tokens.*max_length is 4"),
        ({"data": [[0] * 9]}, ValueError, "read 8 tokens"),
        ({"data": lt.zoo.markov_pool(2, 4)}, ValueError, "4 tokens.*model has 3"),
        ({"data": [[0, 1]], "targets": "exact"}, ValueError, "needs a Language"),
        ({"data": [[0, 5]]}, ValueError, "id 5 at position 1"),
        ({"data": [[]]}, ValueError, "no tokens"),
        ({"data": ["a b"]}, TypeError, "into ids with .*encode"),
        ({"targets": "soft"}, ValueError, "'sampled' or 'exact'"),
        ({"learning_rate": 0.1}, ValueError, "for the default optimiser"),
        ({"optimizer": optax.adam}, TypeError, r"such as optax.adam\(1e-3\)"),
        ({"key": 0}, TypeError, "random key"),
        ({"model": [tiny(), tiny(positions="learned")]}, ValueError, "Models 0 and 1 differ"),
        ({"checkpoint": "run.json"}, ValueError, "run.safetensors"),
    ]:
        with pytest.raises(error, match=message):
            train(**options)


def test_a_probe_recovers_an_affine_map_and_not_noise():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(200, 5, 4)), rng.normal(size=(4, 3))
    y, mask = x @ weights + 2, np.tile(np.arange(5) < 4, (200, 1))
    y[:, 4] = np.nan
    fit = lt.nn.probe(x, y, mask=mask)
    assert_close([fit.r2, *fit.bias], [1, 2, 2, 2])
    assert_close(fit.weights, weights)
    assert abs(fit.shuffled_r2) < 0.05
    # Each sequence has its own feature and target, which only a leak could predict.
    names = np.repeat(np.eye(200)[:, None], 5, axis=1)
    noisy = names + rng.normal(0, 0.01, names.shape)
    assert abs(lt.nn.probe(noisy, names @ rng.normal(size=200)).r2) < 0.05


@pytest.mark.slow
def test_the_command_survives_being_killed(tmp_path):
    def command(folder):
        options = "--steps 3000 --length 6 --width 8 --depth 1 --heads 2 --checkpoint-every 50"
        return [
            sys.executable,
            "-m",
            "lmtheory",
            "train",
            "mess3",
            "--out",
            folder,
            *options.split(),
        ]

    checkpoint = tmp_path / "killed" / "checkpoint.safetensors"
    with subprocess.Popen(command(checkpoint.parent), stderr=subprocess.DEVNULL) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    stopped = lt.load(checkpoint).step
    assert 0 < stopped < 3000
    resumed = subprocess.run(command(checkpoint.parent), check=True, capture_output=True, text=True)
    assert re.match(rf"step +{stopped} of 3000", resumed.stderr)
    subprocess.run(command(tmp_path / "whole"), check=True, capture_output=True)
    assert_same(*(lt.load(tmp_path / name / "model.safetensors") for name in ("killed", "whole")))


@pytest.mark.slow
def test_the_command_reads_a_corpus_and_explains_mistakes(tmp_path):
    (tmp_path / "corpus.txt").write_text("A B C\nB B\n")
    base = "train", "mess3", "--out", tmp_path / "run", "--corpus", tmp_path / "corpus.txt"
    base += "--width", 8, "--steps", 20
    assert invoke(*base).exit_code == 0
    assert lt.load(tmp_path / "run" / "model.safetensors").max_length == 2
    with (tmp_path / "run" / "history.csv").open() as file:
        assert [*csv.DictReader(file)][-1].keys() == {"step", "loss", "kl"}
    for more, message in [
        (("--seed", 1), "another model"),
        (("--targets", "soft"), "'sampled' or 'exact'"),
        (("--out", tmp_path / "other", "--learning-rate", 1e30), "lower learning rate"),
    ]:
        result = invoke(*base, *more)
        assert (result.exit_code, message in result.stderr.splitlines()[-1]) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "history.csv"])
def test_the_command_replaces_no_file_of_the_user(name, tmp_path):
    command = "train", "mess3", "--out", tmp_path, "--width", 8, "--steps", 4, "--length", 4
    path = tmp_path / name
    path.write_text("mine")
    assert f"{name} exists" in invoke(*command).stderr
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(name, "mine")]

    path.unlink()
    assert [invoke(*command).exit_code for _ in range(2)] == [0, 0]
    for change in lambda: path.write_text("mine"), lambda: lt.save(tiny(), path):
        change()
        before = path.read_bytes()
        assert f"{name} differs" in invoke(*command).stderr
        assert path.read_bytes() == before
    path.unlink()
    assert (invoke(*command).exit_code, path.exists()) == (0, True)


@pytest.mark.slow
def test_a_first_run_is_few_programs_and_other_settings_are_none(compilations, float32):
    language, key = lt.zoo.markov_pool(2, 3), jax.random.key(0)
    jax.clear_caches()
    model = tiny()
    compilations.clear()
    first = train(model, language, optimizer=None, key=key)
    assert 0 < len(compilations) <= 8
    compilations.clear()
    faster = train(tiny(), language, optimizer=None, key=key, learning_rate=0.05)
    longer = train(tiny(), language, optimizer=None, key=key, steps=90)
    assert not compilations
    for other in faster, longer:  # The settings did reach the program.
        assert other.losses[0] == first.losses[0]
        assert other.losses[50] != first.losses[50]


@pytest.mark.slow
def test_only_a_run_with_a_checkpoint_tries_its_optimiser_at_length(tmp_path, monkeypatch):
    module, trials = sys.modules["lmtheory.nn._training.train"], []
    monkeypatch.setattr(
        module, "trial_updates", lambda *x: trials.append(int(x[2])) or trial_updates(*x)
    )
    run = train(steps=150)
    assert trials == [100, 100]  # On its own weights, and on those that a later stage can know.
    train(steps=150, checkpoint=tmp_path / "kept")
    assert trials == [100, 100, 150, 100]
    lt.save(run, tmp_path / "saved")
    assert_same_run(train(steps=150, checkpoint=tmp_path / "saved"), run)
    with pytest.raises(ValueError, match="another optimizer"):
        train(steps=150, checkpoint=tmp_path / "saved", optimizer=optax.adam(0.03))
