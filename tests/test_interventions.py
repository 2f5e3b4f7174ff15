"""Sites, edits and patching, against changed weights, plain loops and PyTorch."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lmtheory as lt

from . import networks
from .families import assert_close, everyday, same

KEY = jax.random.key(0)
TOKENS = np.array([[0, 2, 1, 0, 2], [1, 1, 0, -1, -1]])
OTHER = np.array([[1, 2, 1, 2, 2], [0, 1, 2, -1, -1]])
slow = pytest.mark.slow


def make(**options):
    options = {"width": 8, "depth": 2, "heads": 2, "dtype": "float64"} | options
    model = lt.nn.Transformer(3, 8, key=KEY, **options)
    rng = np.random.default_rng(0)  # So that no gain is 1, and no bias 0.
    return jax.tree.map(lambda x: x + rng.normal(0, 0.3, x.shape).astype(x.dtype), model)


@pytest.fixture(scope="module")
def model():
    return make()


def test_the_cache_holds_the_pass(model):
    log_probs, cache = model.run(TOKENS)
    assert tuple(cache) == model.sites
    assert model.run(TOKENS[:0])[0].shape == (0, 6, 3)
    assert_close(log_probs, model.next_log_probs(TOKENS))
    c = {site.removeprefix("blocks.1."): np.asarray(x)[0] for site, x in cache.items()}
    assert_close(c["pattern"], jax.nn.softmax(c["scores"]))
    assert_close(c["z"], np.einsum("hts,shd->thd", c["pattern"], c["v"]))
    assert_close(c["attn_out"], c["z"].reshape(6, 8) @ np.asarray(model.blocks[1].attention.output))
    assert_close(c["resid_mid"], c["blocks.0.resid_post"] + c["attn_out"])
    assert_close(c["resid_post"], c["resid_mid"] + c["mlp_out"])
    assert_close(np.einsum("thd,thd->ht", c["q"], c["k"]) / 2, c["scores"].diagonal(0, 1, 2))
    assert_close(cache["blocks.1.resid_post"], model.activations(TOKENS)[:, 2])
    assert_close(cache["blocks.0.pattern"], model.attention_patterns(TOKENS)[:, 0])


def test_an_edit_equals_the_same_change_to_the_weights(model):
    def scaled(where, factor):
        return eqx.tree_at(where, model, replace_fn=lambda x: x * factor).next_log_probs(TOKENS)

    for site, edit, where, factor in [
        ("embed", lambda x: 2 * x, lambda m: m.embedding, 2),
        ("blocks.0.resid_pre", lambda x: -x, lambda m: m.embedding, -1),
        ("blocks.0.q", lambda x: 3 * x, lambda m: m.blocks[0].attention.query, 3),
        ("blocks.1.scores", lambda x: 0 * x, lambda m: m.blocks[1].attention.key, 0),
        (
            "blocks.1.z",
            lambda x: x.at[..., 0, :].set(0),
            lambda m: m.blocks[1].attention.output,
            1.0 * (np.arange(8) >= 4)[:, None],
        ),
        ("blocks.0.mlp_post", lambda x: x / 2, lambda m: m.blocks[0].feed_forward.second, 0.5),
    ]:
        assert_close(model.run(TOKENS, {site: edit})[0], scaled(where, factor))


def test_every_site_matters_and_padding_does_not(model):
    plain = model.run(TOKENS)[0]
    for site in model.sites:
        edits = {site: lambda x: jnp.cos(jnp.nan_to_num(x, neginf=0.0))}
        found = model.run(TOKENS, edits)[0]
        assert np.abs(found - plain).max() > 1e-3, site
        longer = model.run(np.where(TOKENS < 0, 2, TOKENS), edits)[0]
        assert_close(found[1], longer[1, np.minimum(range(6), 3)])


@slow
def test_edits_under_jit_vmap_and_grad(model):
    def loss(scale, tokens):
        return model.run(tokens, {"blocks.0.v": lambda v: scale * v})[0][..., -1, 0].sum()

    both = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))(0.5, TOKENS)
    assert_close(both[0].sum(), loss(0.5, TOKENS))
    slope = (loss(0.500001, TOKENS) - loss(0.499999, TOKENS)) / 2e-6
    assert both[1].sum() == pytest.approx(slope)
    assert np.isnan(jax.jit(model.run)(np.array([0, 7, 1]))[1]["embed"]).any(axis=1).tolist() == [
        0,
        0,
        1,
        1,
    ]


@slow
def test_an_edited_model_is_a_predictor(model):
    edits, language = {"blocks.1.attn_out": lambda x: x / 2}, lt.zoo.mess3()
    twice = lt.nn.edited(lt.nn.edited(model, edits), edits)
    changed = eqx.tree_at(lambda m: m.blocks[1].attention.output, model, replace_fn=lambda x: x / 4)
    same(lt.kl(language, twice, TOKENS), lt.kl(language, changed, TOKENS))
    same(lt.exact_error(language, twice, 2), lt.exact_error(language, changed, 2))
    same(lt.nn.logit_lens(twice, TOKENS), lt.nn.logit_lens(changed, TOKENS))


def test_head_scores_lens_and_contributions(model):
    log_probs, cache = jax.device_get(model.run(TOKENS))
    patterns = np.stack([cache[f"blocks.{i}.pattern"] for i in range(2)])
    kinds = [lambda x, t, s: s == t - 1, lambda x, t, s: s < t and x[s] == x[t]]
    kinds.append(lambda x, t, s: 0 < s <= t and x[s - 1] == x[t])
    for found, kind in zip(lt.nn.head_scores(model, TOKENS), kinds, strict=True):
        rows = [
            (b, t, [s + 1 for s in range(5) if kind(x, t, s)])
            for b, x in enumerate(TOKENS)
            for t in range(5)
            if x[t] >= 0
        ]
        assert_close(
            found, np.mean([patterns[:, b, :, t + 1][..., s].sum(-1) for b, t, s in rows if s], 0)
        )
    lens = lt.nn.logit_lens(model, TOKENS)
    assert_close(lens[:, -1], log_probs)
    assert_close(
        lens[:, 1], eqx.tree_at(lambda m: m.blocks, model, model.blocks[:1]).next_log_probs(TOKENS)
    )
    last, rest = (
        cache["blocks.1.resid_post"],
        sum(cache[x] for x in cache if x.endswith(("embed", "mlp_out"))),
    )
    rest = (
        rest / np.sqrt(np.mean(last**2, -1, keepdims=True) + 1e-6) * np.asarray(model.output_gain)
    )
    heads = lt.nn.head_contributions(model, TOKENS).sum(axis=(1, 2))
    assert_close(jax.nn.log_softmax(heads + rest @ np.asarray(model.unembedding)), log_probs)


@everyday(
    "case",
    ["z head", "resid_pre position", "pattern head", "k position", "mlp_post position"],
    "z head",
)
def test_a_sweep_equals_a_loop_of_edits(case, model):
    (site, by), language, clean = case.split(), lt.zoo.mess3(), model.run(TOKENS)[1]
    axis = {"z": 2, "pattern": 1}.get(site, 1)

    def one(name, i):
        index = (slice(None),) * axis + (i,)
        return model.run(OTHER, {name: lambda x: x.at[index].set(clean[name][index])})[0]

    rows = np.array(
        [[one(f"blocks.{b}.{site}", i) for i in range(2 if by == "head" else 6)] for b in range(2)]
    )
    found = lt.nn.patch(model, TOKENS, OTHER, site, lambda x: x[:, -1, 0].sum(), by=by)
    assert_close(found, rows[..., -1, 0].sum(axis=-1))
    log_p, real = np.asarray(language.next_log_probs(TOKENS)), np.c_[[1, 1], TOKENS] >= 0
    expected = (np.exp(log_p) * (log_p - rows)).sum(-1)[..., real].mean(-1)
    assert_close(lt.nn.patch(model, TOKENS, OTHER, site, language=language, by=by), expected)


def test_mistakes_are_named(model):
    for call, message in [
        (
            lambda: model.run(TOKENS, {"blocks.0.attn.hook_z": abs}),
            "nearest known name is 'blocks.0.z'",
        ),
        (lambda: model.run(TOKENS, {"embed": lambda x: x[0]}), r"keep the shape \(2, 6, 8\)"),
        (lambda: model.run(TOKENS, {"embed": lambda x: None}), "returned a NoneType"),
        (lambda: lt.nn.edited(model, {"embed": 0}), "must be a function"),
        (lambda: lt.nn.edited(make(hidden=0), {"blocks.0.mlp_out": abs}), "attention-only"),
        (lambda: lt.nn.patch(model, TOKENS, OTHER[0], "z"), "unequal"),
        (lambda: lt.nn.patch(model, TOKENS, OTHER[::-1], "z"), "unequal lengths"),
        (lambda: lt.nn.patch(model, TOKENS, OTHER, "z", lt.zoo.mess3()), "pass language="),
        (lambda: lt.nn.patch(model, TOKENS, OTHER, "patern"), "'pattern'"),
        (lambda: lt.nn.patch(model, TOKENS, OTHER, "mlp_out", by="head"), "no heads"),
        (lambda: lt.nn.to_transformers(make(positions="none")), "positions='none'"),
        (lambda: lt.nn.to_transformers(make(variant="paper")), "variant='paper'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_one_attention_block_with_no_positions_reads_a_bag(tmp_path):
    model = make(depth=1, hidden=0, positions="none")
    one, other = model.next_log_probs([[0, 1, 2, 1], [2, 0, 1, 1]])[:, -1]
    assert_close(one, other)
    lt.save(model, tmp_path / "file")
    assert eqx.tree_equal(lt.load(tmp_path / "file"), model)


@slow
def test_steering_moves_a_trained_model_and_a_control_does_not(tmp_path):
    language, model = lt.zoo.mess3(), lt.nn.Transformer(3, 8, width=32, depth=2, heads=4, key=KEY)
    options = {"steps": 200, "key": KEY, "targets": "exact", "progress": False}
    run = lt.nn.train(
        model, language, snapshots=[200, 0, 7], checkpoint=tmp_path / "run", **options
    )
    assert list(lt.load(tmp_path / "run").snapshots) == [0, 7, 200]
    assert eqx.tree_equal(run.snapshots[0], model)
    with pytest.raises(ValueError, match="holds step 201"):
        lt.nn.train(model, language, snapshots=[201], **options)
    texts, fresh = np.split(np.asarray(language.sample(KEY, 512, 8).tokens), 2)
    probe = lt.nn.probe(run.model.activations(texts)[:, -1], language.beliefs(texts))
    found = lt.nn.steer(run.model, language, probe, fresh)
    assert found.floor < found.steered < found.before / 20 < found.control / 10


@pytest.mark.parametrize(
    "options",
    [pytest.param(x, marks=networks.needs_torch) for x in ({}, {"hidden": 0, "head_size": 6})],
)
def test_the_exported_model_has_the_same_logits(options, tmp_path):
    import torch
    import transformers

    model = make(dtype="float32", **options)
    lt.nn.to_transformers(model).save_pretrained(tmp_path)
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    lt.nn.to_tokenizer(["A", "B", "C"]).save_pretrained(tmp_path)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)("A C B A C")["input_ids"]
    assert ids == [3, *TOKENS[0]]
    logits = network(torch.tensor([ids])).logits.detach()[0, :, :-1]
    assert_close(logits.log_softmax(-1).numpy(), model.next_log_probs(TOKENS[0]), np.float32)


@slow
def test_the_exported_tokenizer_reads_characters_as_its_language_does():
    pytest.importorskip("transformers")
    language = lt.Language(lt.NGramTasks([[0.25] * 4]), vocabulary=["a", " ", "\n", "<eos>"])
    text = "a a\n\na<eos>"
    ids = lt.nn.to_tokenizer(language.vocabulary)(text)["input_ids"]
    assert ids == [4, *language.encode(text)] == [4, 0, 1, 0, 2, 2, 0, 3]
