"""Recurrent models and tied blocks, against a transcription that takes a token at a time."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_softmax

import lmtheory as lt

from .families import assert_close, everyday
from .test_training import KEY, assert_same, assert_same_run, train

CELLS = "lstm", "gru", "linear"
TOKENS = np.array([0, 2, 1, 1, 0, 2])


def build(kind, max_length=8, depth=2, dtype=np.float64, **options):
    options |= {"width": 8, "depth": depth, "key": jax.random.key(3), "dtype": dtype}
    if kind == "tied":
        return lt.nn.Transformer(3, max_length, heads=2, tied=True, **options)
    model = lt.nn.Recurrent(3, max_length, cell=kind, key_size=3, **options)
    rng = np.random.default_rng(0)  # So that no bias is 0 and no gain is 1.
    return jax.tree.map(lambda x: x + jnp.asarray(rng.normal(0, 0.1, x.shape), x.dtype), model)


def norm(x, gain):
    return x / np.sqrt(np.mean(x * x) + 1e-6) * gain


def transcribed(model, tokens, change=lambda site, place, value: value):
    """The log-probabilities, with `change` applied to each memory and state as it is made."""
    model, rows = jax.tree.map(np.asarray, model), []
    stream = [model.embedding[token] for token in [-1, *tokens]]
    for index, block in enumerate(model.blocks):
        cell, name, width = block.cell, f"blocks.{index}.", model.width
        state, memory, inputs = np.zeros(cell.state_size), np.zeros(width), []
        for t, x in enumerate(stream):
            now = norm(x, block.cell_gain) @ cell.input + cell.bias
            if model.cell == "lstm":
                i, f, g, o = np.split(now + state @ cell.recurrence, 4)
                memory = change(name + "memory", t, expit(f) * memory + expit(i) * np.tanh(g))
                out = state = change(name + "state", t, expit(o) * np.tanh(memory))
            elif model.cell == "gru":
                (r, z, n), past = np.split(now, 3), np.split(state @ cell.recurrence, 3)
                z, n = expit(z + past[1]), np.tanh(n + expit(r + past[0]) * past[2])
                out = state = change(name + "state", t, (1 - z) * n + z * state)
            else:
                heads = len(cell.log_rates)
                inputs.insert(0, now[width:-heads])
                mixed = sum(a * b for a, b in zip(inputs, cell.taps[::-1], strict=False))
                value, key, query = np.split(mixed * expit(mixed), [width, width + 3])
                step = np.log1p(np.exp(now[-heads:])).repeat(width // heads)
                decay = np.exp(-step * np.exp(cell.log_rates).repeat(width // heads))
                matrix = decay[:, None] * state.reshape(width, 3) + np.outer(step * value, key)
                state = change(name + "state", t, matrix.ravel())
                out = (state.reshape(width, 3) @ query + value) * now[:width] * expit(now[:width])
            x, layer = x + out @ cell.output, block.feed_forward
            if layer is not None:
                hidden = norm(x, block.feed_forward_gain) @ layer.first + layer.first_bias
                x = x + np.maximum(hidden, 0) @ layer.second + layer.second_bias
            stream[t] = x
    rows = [norm(x, model.output_gain) @ model.unembedding for x in stream]
    return log_softmax(rows, axis=-1)


@pytest.mark.parametrize("cell", CELLS)
def test_a_model_equals_its_transcription(cell):
    model, texts = build(cell), [TOKENS, TOKENS[:2], TOKENS[:0]]
    for text, rows in zip(texts, np.asarray(model.next_log_probs(texts)), strict=True):
        assert_close(rows, transcribed(model, text)[np.minimum(np.arange(7), len(text))])


@pytest.mark.slow
@pytest.mark.parametrize("length", [64, 200])
def test_the_linear_cell_is_right_across_its_chunks_and_has_no_loop(length):
    model = build("linear", length, hidden=0)
    tokens = np.random.default_rng(0).integers(3, size=length)
    assert_close(model.next_log_probs(tokens), transcribed(model, tokens))
    from lmtheory.nn._models.forward import last_stream

    program = str(jax.make_jaxpr(jax.grad(lambda x: last_stream(x, tokens).sum()))(model))
    assert "scan" not in program
    assert "while" not in program


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_cells_are_those_of_pytorch(cell):
    torch = pytest.importorskip("torch")
    model = build(cell)
    cache, own = model.run(TOKENS)[1], jax.tree.map(np.array, model.blocks[0])
    theirs = getattr(torch.nn, cell.upper())(8, 8).double()
    weights = own.cell.input.T, own.cell.recurrence.T, own.cell.bias, 0 * own.cell.bias
    theirs.load_state_dict(dict(zip(theirs.state_dict(), map(torch.tensor, weights), strict=True)))
    inputs = np.array([norm(x, own.cell_gain) for x in np.asarray(cache["embed"])])
    assert_close(cache["blocks.0.state"], theirs(torch.tensor(inputs))[0].detach().numpy())


@everyday("case", ["gru state", "lstm state", "lstm memory", "linear state"], "gru state")
def test_an_edited_state_reaches_the_later_tokens(case):
    cell, name = case.split()
    model, site = build(cell), f"blocks.0.{name}"
    expected = transcribed(model, TOKENS, lambda k, t, x: x / 2 + (t == 2) if k == site else x)
    assert np.abs(expected - transcribed(model, TOKENS))[-1].max() > 1e-4
    edits = {site: lambda x: (x / 2).at[..., 2, :].add(1)}
    assert_close(model.run(TOKENS, edits)[0], expected)
    assert_close(lt.nn.edited(model, edits).next_log_probs([TOKENS, TOKENS])[1], expected)
    # Outside jit an edit may use NumPy, and the cache holds what it made.
    assert not np.any(model.run(TOKENS, {site: lambda x: 0 * np.array(x)})[1][site])


@pytest.mark.slow
def test_an_edit_of_the_last_state_finds_it_in_a_padded_batch():
    model, site = build("gru"), "blocks.1.state"
    found = model.run([TOKENS, TOKENS[:3]], {site: lambda x: x.at[..., -1, :].set(0)})[0]
    expected = transcribed(model, TOKENS[:3], lambda k, t, x: x * ((k, t) != (site, 3)))
    assert_close(found[1, :4], expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["state", "memory"])
def test_patching_a_state_equals_doing_it_by_hand(name):
    model, corrupted = build("lstm"), TOKENS[::-1]
    cache, expected = model.run(TOKENS)[1], np.zeros((2, 7))
    for block, place in np.ndindex(2, 7):
        here = f"blocks.{block}.{name}", place

        def change(site, t, value, here=here):
            return np.asarray(cache[site][t]) if (site, t) == here else value

        expected[block, place] = transcribed(model, corrupted, change)[-1, 0]
    assert_close(lt.nn.patch(model, TOKENS, corrupted, name, lambda x: x[-1, 0]), expected)


@everyday("kind", [*CELLS, "tied"])
def test_sampling_goes_on_from_each_prompt(kind):
    model, prompts = build(kind), [[0, 2, 1, 1], [1], []]
    drawn = np.asarray(model.sample(KEY, 3, 5, prompt=prompts, temperature=0))
    for prompt, tokens in zip(prompts, drawn, strict=True):
        rows = model.next_log_probs([*prompt, *tokens[:-1]])[len(prompt) :]
        np.testing.assert_array_equal(tokens, np.argmax(rows, axis=1))
    pairs = np.asarray(model.sample(KEY, 20_000, 2, prompt=[1, 0])) @ [3, 1]
    rows = np.exp(model.next_log_probs([[1, 0, token] for token in range(3)]))
    law = (rows[0, 2][:, None] * rows[:, 3]).ravel()
    np.testing.assert_allclose(np.bincount(pairs) / len(pairs), law, atol=0.012)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*CELLS, "tied"])
def test_a_model_trains_resumes_and_is_probed(kind, tmp_path):
    language, model = lt.zoo.mess3(), build(kind, dtype=np.float32)
    options = {"optimizer": None, "targets": "exact", "steps": 100, "checkpoint": tmp_path / "run"}
    run = train(model, language, **options)
    assert run.history["kl"][-1] < run.history["kl"][0] / 20
    assert_same_run(lt.load(tmp_path / "run"), run)
    assert_same_run(train(model, language, **options), run)
    tokens = language.sample(KEY, 512, 8).tokens
    fit = lt.nn.probe(run.model.activations(tokens)[:, -1], language.beliefs(tokens))
    assert fit.r2 > 0.9
    steering = lt.nn.steer(run.model, language, fit, tokens)
    assert steering.steered < steering.before / 2
    lens = lt.nn.logit_lens(run.model, tokens[:2])
    assert_close(lens[:, -1], run.model.next_log_probs(tokens[:2]), np.float32)


@pytest.mark.parametrize("kind", [*CELLS, "tied"])
def test_a_model_is_saved_whole(kind, tmp_path):
    for options in {}, {"hidden": 0, "dtype": np.float32, "depth": 5}:
        lt.save(model := build(kind, **options), tmp_path / "model")
        assert_same(lt.load(tmp_path / "model"), model)


@pytest.mark.slow
def test_a_tied_model_is_one_block_applied_again_and_again():
    tied = build("tied", depth=3)
    plain = lt.nn.Transformer(3, 8, width=8, depth=3, heads=2, key=KEY, dtype=np.float64)
    parts = tied.embedding, tied.blocks * 3, tied.unembedding
    plain = eqx.tree_at(lambda x: (x.embedding, x.blocks, x.unembedding), plain, parts)
    assert (len(tied.blocks), tied.depth, tied.sites) == (1, 3, plain.sites)
    for read in type(tied).attention_patterns, lt.nn.head_contributions, lt.nn.logit_lens:
        assert_close(read(tied, TOKENS), read(plain, TOKENS))
    one, each = (jax.grad(lambda x: x.next_log_probs(TOKENS)[-1, 0])(x) for x in (tied, plain))
    assert_close(one.blocks[0].attention.key, sum(x.attention.key for x in each.blocks))


def test_what_needs_attention_says_so():
    model = build("gru", hidden=0)
    for call in lt.nn.head_scores, lt.nn.head_contributions, lambda x, _: lt.nn.ablated(x, 0, 0):
        with pytest.raises(TypeError, match="no attention heads"):
            call(model, TOKENS)
    with pytest.raises(ValueError, match="has no feed-forward layers"):
        model.run(TOKENS, {"blocks.0.mlp_out": abs})
    with pytest.raises(ValueError, match="'lstm' or 'gru' or 'linear', but is 'mamba'"):
        build("mamba")
    with pytest.raises(ValueError, match="with tied weights the limit is 256"):
        build("tied", depth=10**6)
