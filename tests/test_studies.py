"""Logging a run, going on from it, and models side by side that differ in more than their seeds."""

import jax
import numpy as np
import optax
import pytest

import lmtheory as lt

from .families import assert_close
from .test_training import KEY, assert_same, assert_same_run, tiny, train

POOLS = [lt.zoo.markov_pool(2, 3), lt.zoo.markov_pool(3, 3, seed=1)]
KEYS = jax.random.split(KEY)


def rows(history):
    return [dict(zip(history, row, strict=True)) for row in zip(*history.values(), strict=True)]


def test_the_callback_gets_each_record_once_across_an_interruption(tmp_path):
    seen = []

    def log(step, model, record):
        seen.append((step, model, record))
        if len(seen) == 2:
            raise KeyboardInterrupt

    options = {"records": 3, "callback": log, "checkpoint": tmp_path / "run", "snapshots": [20]}
    with pytest.raises(KeyboardInterrupt):
        train(**options)
    run = train(**options)
    assert [step for step, _, _ in seen] == [0, 20, 40, 60]
    assert [record for _, _, record in seen] == rows(run.history)
    assert_same([seen[i][1] for i in (0, 1, 3)], [tiny(), run.snapshots[20], run.model])
    with pytest.raises(TypeError, match=r"function of \(step, model, record\)"):
        train(callback=[print])


@pytest.mark.slow
def test_tensorboard_reads_what_the_callback_wrote(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.importorskip("torch.utils.tensorboard").SummaryWriter(tmp_path) as writer:
        run = train(callback=lambda step, _, record: writer.add_scalar("kl", record["kl"], step))
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("kl")
    assert [x.step for x in events] == run.history["step"].tolist()
    assert_close([x.value for x in events], run.history["kl"], np.float32)


def test_a_continued_run_is_the_longer_one_under_a_constant_rate(tmp_path):
    lt.save(train(steps=21, records=1), tmp_path / "first")
    more = train(lt.load(tmp_path / "first"), steps=39, records=3, snapshots=[21, 30])
    whole = train(snapshots=[30])
    assert_same((more.model, more.losses, more.step), (whole.model, whole.losses, 60))
    assert_same(more.snapshots[30], whole.snapshots[30])
    assert more.history["step"].tolist() == [0, 21, 21, 30, 34, 47, 60]
    assert more.history["stage"].tolist() == [0, 0, 1, 1, 1, 1, 1]
    with pytest.raises(ValueError, match="holds step 5, but they run from 60 to 70"):
        train(more, steps=10, snapshots=[5])


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.adam(optax.cosine_decay_schedule(0.02, 60))])
def test_fine_tuning_starts_a_new_schedule_and_resumes(optimizer, tmp_path):
    first = train(optimizer=optimizer, checkpoint=tmp_path / "first")
    options = {"optimizer": optimizer, "records": 3, "checkpoint": tmp_path / "second"}
    whole = train(first, POOLS[1], **options | {"checkpoint": None})
    before, *_, after = whole.history["kl"][whole.history["stage"] == 1]
    assert before > 3 * max(first.history["kl"][-1], after)

    def stop(step, *_):
        if step == 80:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(first, POOLS[1], callback=stop, **options)
    assert_same_run(train(first, POOLS[1], **options), whole)
    with pytest.raises(ValueError, match="another language"):
        train(first, POOLS[0], **options)
    with pytest.raises(ValueError, match="Each stage needs a file of its own"):
        train(first, optimizer=optimizer, checkpoint=tmp_path / "first")
    with pytest.raises(ValueError, match="pass it to train in place of the model"):
        train(optimizer=optimizer, steps=120, checkpoint=tmp_path / "first")


@pytest.mark.slow
def test_a_schedule_that_has_run_down_starts_again_on_the_same_data():
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 20))
    first = train(optimizer=optimizer, steps=20)
    more = train(first, optimizer=optimizer, steps=20)
    assert more.history["kl"][-1] < 0.8 * first.history["kl"][-1]
    assert (more.optimizer_state["0.count"], more.optimizer_state["1.count"]) == (40, 20)


@pytest.mark.slow
def test_a_stage_on_a_corpus_has_no_kl_and_one_with_smaller_batches_sees_new_texts():
    later = train(train(records=1), [[0, 1, 2], [1, 1]], steps=5, records=1)
    assert np.isnan(later.history["kl"]).tolist() == [False, False, True, True]
    assert np.isfinite(later.history["loss"]).all()

    texts = []

    def watch(tokens):
        texts.append(tokens.tobytes())
        return tokens >= 0

    run = train(steps=16, where=watch)  # The records' texts, and two blocks.
    blocks = set(texts[-2:])
    texts.clear()
    train(run, steps=32, batch_size=16, where=watch)
    assert len(blocks) == 2
    assert blocks.isdisjoint(texts)


@pytest.mark.slow
def test_models_side_by_side_each_have_their_own_language_and_rate(tmp_path):
    seen, rates = [], [0.02, 0.002]
    options = {"optimizer": None, "steps": 16, "records": 2, "targets": "exact"}
    together = options | {"key": KEYS, "learning_rate": rates, "checkpoint": tmp_path / "run"}
    both = train([tiny(0), tiny(1)], POOLS, callback=lambda *x: seen.append(x[2]), **together)
    assert seen == rows(both.history)
    for i in range(2):
        alone = train(tiny(i), POOLS[i], key=KEYS[i], learning_rate=rates[i], **options)
        np.testing.assert_allclose(both.losses[i], alone.losses, rtol=1e-4)
        np.testing.assert_allclose(both.history["kl"][i::2], alone.history["kl"], rtol=1e-3)
    with pytest.raises(ValueError, match="another language"):
        train([tiny(0), tiny(1)], POOLS[::-1], **together)


def test_lists_must_match_the_models():
    with pytest.raises(ValueError, match="There are 3 models, and language is a list of 2"):
        train([tiny()] * 3, POOLS)
    for model in tiny(), [tiny()] * 3:
        with pytest.raises(ValueError, match="learning_rate is a list of 2"):
            train(model, optimizer=None, learning_rate=[0.1, 0.2])
    with pytest.raises(ValueError, match="has 2 tokens"):
        train([tiny()] * 2, [POOLS[0], lt.zoo.markov_pool(2, 2)])


@pytest.mark.slow
def test_a_model_that_diverges_stops_alone(tmp_path):
    models, options = [tiny(0), tiny(1)], {"optimizer": None, "steps": 16, "key": KEYS}
    sound = train(models, learning_rate=[0.02, 0.02], **options)
    options |= {"learning_rate": [1e30, 0.02], "checkpoint": tmp_path / "run"}
    for _ in range(2):  # The second time, from its file.
        with pytest.warns(RuntimeWarning, match="run 0 after step 0"):
            run = train(models, **options)
        assert run.diverged == lt.load(tmp_path / "run").diverged == {0: 0}
        assert_same((run.model, run.losses[1]), ((models[0], sound.model[1]), sound.losses[1]))
        assert np.isnan(run.losses[0]).all()
        assert np.isnan(run.history["kl"][2::2]).all()
        np.testing.assert_array_equal(run.history["kl"][1::2], sound.history["kl"][1::2])
    with pytest.raises(lt.nn.TrainingDiverged, match=r"of run 0 .* of run 1"):
        train(models, **options | {"learning_rate": 1e30, "checkpoint": None})
