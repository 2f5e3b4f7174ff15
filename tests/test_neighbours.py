"""In `lt.nn`, a text's result never depends on the texts beside it, nor on how they are cut up."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt
from lmtheory._execution.options import Execution

from .families import assert_close, everyday

KEY = jax.random.key(0)
TEXTS = [[0, 2, 1, 0], [1, 1]]
PADDED = np.array([[0, 2, 1, 0], [1, 1, -1, -1]])
EDITS = {
    "the last row": {"blocks.0.resid_mid": lambda x: x.at[..., -1, :].multiply(-2)},
    "the row before": {"blocks.0.v": lambda x: x.at[..., -2, :, :].set(0)},
    "a row that one text lacks": {"embed": lambda x: x.at[..., 4, :].set(0)},
    "the last key": {"blocks.0.scores": lambda x: x.at[..., -1].add(3)},
    "a mean over time": {"embed": lambda x: x - x.mean(axis=-2, keepdims=True)},
}


@pytest.fixture(scope="module")
def model():
    return lt.nn.Transformer(3, 4, width=8, depth=1, heads=2, key=KEY, dtype="float64")


def assert_as_alone(function, rows_axis=0, texts=PADDED):
    """For a function whose result for one text has its rows on this axis."""
    together = np.asarray(function(texts))
    for found, text in zip(together, TEXTS, strict=True):
        rows = np.minimum(np.arange(5), len(text))
        assert_close(found, np.take(np.asarray(function(np.array(text))), rows, rows_axis))


@everyday("edits", list(EDITS), "the last row", "the last key")
def test_an_edit_changes_a_text_as_it_would_alone(edits, model):
    assert_as_alone(lambda tokens: model.run(tokens, EDITS[edits])[0])
    expected = model.run(PADDED, EDITS[edits])[0]
    assert np.abs(expected - model.run(PADDED)[0]).max() > 1e-3
    assert_close(lt.nn.edited(model, EDITS[edits]).next_log_probs(PADDED), expected)


@pytest.mark.slow
def test_the_last_row_is_a_texts_own_under_jit_and_vmap(model):
    def run(tokens):
        return model.run(tokens, EDITS["the last row"])[0]

    assert_close(jax.jit(jax.vmap(run))(PADDED)[1, :3], run(TEXTS[1]))


def test_an_edit_may_hold_a_value_for_each_text_or_only_look(model):
    site, seen = "blocks.0.resid_post", []
    wanted, cache = model.run(np.where(PADDED < 0, PADDED, 2 - PADDED))
    edits = {site: lambda _: cache[site], "embed": lambda x: seen.append(x.shape) or x}
    assert_close(model.run(PADDED, edits)[0], wanted)
    assert seen == [(2, 5, 8)]
    found = model.run(PADDED, {site: lambda x: x.at[:, -1].set(cache[site][:, -1])})[0]
    assert_close(found[:, -1], wanted[:, -1])


def test_ragged_lists_are_read_as_padded_ones(model):
    assert_close(model.run(TEXTS)[0], model.run(PADDED)[0])
    assert_as_alone(model.next_log_probs, texts=TEXTS)


@pytest.mark.slow
def test_what_is_read_off_a_text_is_its_own(model):
    assert_as_alone(model.activations, 1, TEXTS)
    assert_as_alone(lambda x: model.attention_patterns(x)[..., :3], 2, TEXTS)
    assert_as_alone(lambda x: lt.nn.logit_lens(model, x), 1, TEXTS)
    assert_as_alone(lambda x: lt.nn.head_contributions(model, x), 2, TEXTS)
    alone = [lt.nn.head_scores(model, text).previous for text in TEXTS]
    assert_close(lt.nn.head_scores(model, TEXTS).previous, np.average(alone, 0, [3, 1]))


@pytest.mark.slow
def test_a_sample_does_not_depend_on_the_prompts_beside_it(model):
    one, other = (
        model.sample(KEY, 16, 3, prompt=[[1]] * 15 + [last], eos=2) for last in ([], [0, 2])
    )
    np.testing.assert_array_equal(one[:15], other[:15])


def test_an_ablation_checks_its_block_and_head(model):
    for block, head, message in [
        (0, 2, "no head 2: they run from 0 to 1"),
        (0, [0, 5], "no head 5"),
        (1, 0, "no block 1"),
        (0, -1, "head must be at least 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            lt.nn.ablated(model, block, head)


def test_an_ablated_head_writes_nothing(model):
    def silent(rows):
        output = np.array(model.blocks[0].attention.output)
        output[rows] = 0
        return eqx.tree_at(lambda m: m.blocks[0].attention.output, model, output).run(PADDED)[0]

    one = lt.nn.ablated(model, 0, jnp.int32(1))
    assert_close(one.next_log_probs(PADDED), silent(slice(4, 8)))
    for both in lt.nn.ablated(one, 0, 0), lt.nn.ablated(model, 0, [0, 1]):
        assert_close(both.next_log_probs(PADDED), silent(slice(8)))


@pytest.fixture(scope="module")
def language():
    return lt.Language(lt.NGramTasks([[0.6, 0.3, 0.1]]))


def test_patching_a_text_from_itself_changes_nothing(model, language):
    plain = lt.kl(language, model, PADDED).mean()
    assert_close(lt.nn.patch(model, TEXTS, TEXTS, "z", language=language), np.full((1, 2), plain))


@pytest.mark.slow
def test_patching_gives_the_mean_over_each_texts_own_rows(model):
    ending = lt.Language(lt.NGramTasks([[0.6, 0.3, 0.1]]), eos=0)
    clean, corrupted = [[1, 2, 1, 0], [1, 1]], [[2, 2, 2, 0], [2, 1]]
    alone = [
        lt.nn.patch(model, *pair, "z", language=ending)
        for pair in zip(clean, corrupted, strict=True)
    ]
    expected = np.average(alone, 0, [4, 3])  # No row follows the end.
    for each in ending, ending.with_execution(memory_budget=2**11):
        assert_close(lt.nn.patch(model, clean, corrupted, "z", language=each), expected)


@pytest.mark.slow
def test_a_small_budget_changes_no_result(model, monkeypatch):
    clean, corrupted = np.random.default_rng(0).integers(3, size=(2, 7, 1, 4))

    def results():
        return (
            lt.nn.patch(model, clean, corrupted, "resid_pre"),
            lt.nn.patch(model, clean, corrupted, "resid_pre", lambda x: x[:, 0, -1, 0].std()),
            lt.nn.logit_lens(lt.nn.ablated(model, 0, 1), clean),
        )

    whole = results()
    monkeypatch.setattr(Execution, "room", 2500)
    for found, expected in zip(results(), whole, strict=True):
        assert_close(found, expected)


@pytest.mark.slow
def test_a_bad_traced_token_spoils_a_sweep(model):
    sweep = jax.jit(lambda tokens: lt.nn.patch(model, tokens, np.zeros(4, int), "z"))
    assert np.isfinite(sweep(np.array([0, 1, 2, 1]))).all()
    assert np.isnan(sweep(np.array([0, 1, 7, 1]))).all()


@everyday("call", ["patch", "patch with a metric", "head_scores"], "patch")
@pytest.mark.usefixtures("float32")
def test_a_large_batch_is_read_within_the_budget(call):
    function = {
        "patch": lambda model, x: lt.nn.patch(model, x, x[::-1], "z"),
        "patch with a metric": lambda model, x: lt.nn.patch(
            model, x, x[::-1], "resid_pre", jnp.max
        ),
        "head_scores": lt.nn.head_scores,
    }[call]
    model = eqx.filter_eval_shape(lt.nn.Transformer, 3, 256, width=32, depth=2, heads=4, key=KEY)
    program = jax.jit(function).lower(model, jax.ShapeDtypeStruct((8192, 256), jnp.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**29


@pytest.mark.slow
def test_a_regression_prompt_is_edited_as_it_would_be_alone():
    model = lt.regression.Transformer(1, 3, width=4, depth=1, heads=1, key=KEY, dtype="float64")
    edits = {"embed": lambda x: x.at[..., -2, :].multiply(-1)}
    x, y = np.sin(np.arange(6.0)).reshape(2, 3, 1), np.cos(np.arange(6.0)).reshape(2, 3)
    mask, alone = np.arange(3) < [[3], [2]], model.run(x[1, :2], y[1, :2], edits)[0].mean
    assert_close(lt.nn.edited(model, edits).predict(x, y, mask).mean[1, :2], alone)
