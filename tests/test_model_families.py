"""Every family of tokenizer and of cache, on tiny networks, against one plain eager pass."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import lmtheory as lt

from . import networks
from .networks import eager, ids_read, near, taken

pytestmark = networks.needs_torch

PAIRS = [
    *[("walk", "ing"), ("walk", " ing"), ("", "walk"), ("", " walk"), (" a", "  b"), ("a\n", "b")],
    *[("a", "\nb"), ("a</s>b", "c</s> a"), ("é", "😀 1"), ("a:", "\n")],
]


@pytest.mark.parametrize("family", networks.TOKENIZERS)
def test_the_ids_decode_to_the_text_after_the_start_token(family, tmp_path):
    model, laws = networks.model(tmp_path, family=family), eager(tmp_path)
    start, dot = 1 if networks.opens_with_bos(family) else 2, model.tokenizer.get_vocab()["."]
    for header, text in PAIRS:
        first, *ids = ids_read(model, header, text)
        assert (first, model.tokenizer.decode(ids)) == (start, header + text)
        own = next(n for n in range(len(ids)) if model.tokenizer.decode(ids[:n]) == header)
        expected = taken(laws, [first, *ids, dot])[1 + own :].sum()
        near(model.log_probs([header], [text + "."]), [[expected]])
    joined, apart = model.log_probs(["walk"], ["ing", " ing"])[:, 0]
    assert abs(joined - apart) > 0.01
    first, *ids = ids_read(model, model.tokenizer.decode([start]) + "walk", "ing")
    assert (first, model.tokenizer.decode(ids)) == (start, "walking")


def test_the_start_token_can_be_chosen(tmp_path):
    folder = networks.save(tmp_path)
    usual = ids_read(lt.pretrained.Model(folder), "walk", "ing")
    for start, expected in (("</s>", [2]), (3, [3]), ("", [])):
        model = lt.pretrained.Model(folder, start=start)
        assert ids_read(model, "walk", "ing") == expected + usual[1:]
    with pytest.raises(ValueError, match="nothing comes before"):
        model.log_probs([""], ["walk"])
    spec = lt.pretrained.Spec({"x": "a", "y": "b"}, ["c"], "walk", answers=[" a"])
    assert np.isfinite(lt.pretrained.read(spec, model).answers.log_plain).all()
    for start in ("two words", 340):
        with pytest.raises(ValueError, match=r"start (must be one|is 340)"):
            lt.pretrained.Model(folder, start=start)


def test_a_tokenizer_that_loses_text_says_so(tmp_path):
    from tokenizers import normalizers

    model = networks.model(tmp_path, family="bytes")
    model.tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.warns(UserWarning, match="reads 'Walk' as 'walk'"):
        model.log_probs(["a"], ["Walk"])
    model = networks.model(tmp_path / "other")
    model.tokenizer.backend_tokenizer.model.byte_fallback = False
    with pytest.raises(ValueError, match="no token for a part"):
        model.log_probs(["a"], ["é"])


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12}
NETWORKS = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 3},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.3},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 12},
    "qwen2": {"rope_parameters": YARN, "max_position_embeddings": 12},
    "mixtral": {"num_local_experts": 3},
    "mamba": {},
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_scores_and_predictions_are_those_of_one_plain_pass(kind, tmp_path, monkeypatch):
    from lmtheory.pretrained import _forward

    dtype = "float64" if kind == "mixtral" else "float32"
    model = networks.model(tmp_path, kind, "bytes-bos", dtype=dtype, **NETWORKS[kind])
    laws, (a, b) = eager(tmp_path, dtype), model.tokenizer.convert_tokens_to_ids(["x", "y"])
    texts = [[0, 1, 1, 0, 1, 0, 0, 0, 1, 1, 0, 1, 1, 1][:n] for n in (1, 2, 7, 8, 9, 10, 14)]
    ids = [[1, a, a, b, *((a, b)[i] for i in text)] for text in texts]
    rows = [laws(x)[3:, [a, b]] for x in ids]
    for logits_at_once in (2**24, 3 * 340):
        monkeypatch.setattr(_forward, "_LOGITS_AT_ONCE", logits_at_once)
        found = model.log_probs(["xxy"], ["".join("xy"[i] for i in text) for text in texts])
        near(found[:, 0], [taken(laws, x)[4:].sum() for x in ids])
        predictor = model.as_predictor(["x", "y"], prefix="xxy")
        found, outside = predictor.next_log_probs(texts), predictor.outside(texts)
        for i, own in enumerate(rows):
            own = own[np.minimum(np.arange(15), len(own) - 1)]
            near(found[i], own - logsumexp(own, axis=1, keepdims=True))
            near(outside[i], 1 - np.exp(own).sum(axis=1))
    assert not model.network.use_kernels
    assert kind != "qwen2" or model.context == 48


def test_the_logits_of_a_long_text_are_never_whole(tmp_path):
    model, sizes = networks.model(tmp_path, family="bytes", vocab_size=151_936), []
    head = model.network.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: sizes.append(logits.numel()))
    model.log_probs(["a"], ["x" * 400])
    model.as_predictor(["x", "y"]).next_log_probs(np.eye(8, 50, dtype=int))
    assert max(sizes) <= 2**24 < sum(sizes) / 7


@pytest.mark.parametrize("family", networks.TOKENIZERS)
@pytest.mark.parametrize(
    ("words", "prefix", "separator"),
    [(["a", "b"], "walk: ", ", "), ([" a", " b"], "walk:", ","), (["a", "b"], "walk\n", "\n")],
)
def test_a_predictor_reads_its_separator(family, words, prefix, separator, tmp_path):
    model, laws = networks.model(tmp_path, family=family), eager(tmp_path)
    predictor, tokens = model.as_predictor(words, prefix=prefix, separator=separator), [0, 1, 1]
    rows = predictor.next_log_probs([tokens, tokens[:1]])
    for place in range(4):
        before = prefix + "".join(words[x] + separator for x in tokens[:place])
        texts = [ids_read(model, before + word, ".")[:-1] for word in words]
        expected = np.array([taken(laws, ids)[-1] for ids in texts])
        near(rows[0, place], expected - logsumexp(expected))
    near(rows[1, 3], rows[0, 1])


def test_separators_take_room_and_a_pretrained_model_can_be_asked_what_it_believes(tmp_path):
    model = networks.model(tmp_path, max_position_embeddings=32)
    predictor = model.as_predictor(["a", "b"], separator=", ")
    assert predictor.max_length == 15
    with pytest.raises(TypeError, match="separator"):
        model.as_predictor(["a", "b"], separator=None)
    assert repr(predictor).endswith("a, b,')")
    with pytest.warns(UserWarning, match="reads two"):
        spaced = model.as_predictor([" a", " b"], separator=", ")
    with pytest.raises(ValueError, match="has the id"):
        lt.kl(lt.Language(lt.NGramTasks([[0.5, 0.5]]), vocabulary=["b", "a"]), spaced, [0])
    with pytest.raises(TypeError, match="as_predictor"):
        lt.coherence(model, [0])
    coins, tokens = lt.zoo.markov_pool(2, 2), np.tri(4, 15, dtype=int)
    outside = predictor.outside(tokens)
    near(lt.coherence(predictor, tokens)["outside"], outside[:, :15].mean(axis=0))
    near(lt.fit(coins, tokens, to=predictor, free="prior").outside, outside.mean())
    best = lt.elicit(predictor, coins, 0, 3)
    near(best.outside, predictor.outside(best.tokens)[-1])
    assert best.exhaustive
    assert not lt.elicit(predictor, coins, 0, 10, beam=2).exhaustive


def test_a_predictor_serves_the_evaluations(tmp_path):
    model = networks.model(tmp_path, max_position_embeddings=32)
    language = lt.Language(lt.Delimited(lt.zoo.markov_pool(3, 2).tasks, every=2))
    predictor = model.as_predictor([" a", " b", "\n"])
    prompts = lt.sample_prompts(language, jax.random.key(0), 4, 2)
    tokens = np.asarray(prompts.tokens(2))
    log_p, log_q = language.next_log_probs(tokens)[:, -1], predictor.next_log_probs(tokens)[:, -1]
    expected = np.sum(np.exp(log_p[:, :2]) * (log_p - log_q)[:, :2], axis=1)
    near(lt.kl(language, predictor, tokens).nats[:, -1], expected)
    assert lt.few_shot_curves(language, prompts, predictor)["kl"].min() > 0
    assert lt.exact_error(language, predictor, 3).sup > 0.1
    assert lt.theory.check_icl(language, lt.Prompt([("0", "1")], "0"), 1, predictor).error > 0.01
    for call, message in [
        (lambda: model.as_predictor([" a", "walked"]), r"'walked' is 3 tokens.*' walk', 'walk'"),
        (lambda: model.as_predictor([" a", " a"]), "same token"),
        (lambda: predictor.next_log_probs([0] * 32), "room for 31"),
        (lambda: predictor.next_log_probs([3]), "outside the vocabulary"),
        (lambda: model.as_predictor("ab"), "list of texts"),
        (lambda: jax.jit(predictor.next_log_probs)(tokens), "outside jit"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


SPEC = lt.pretrained.Spec(
    {"x": "Go.\n", "y": "Stop now.\n"},
    [{"input": "walk", "output": "a"}, {"input": "b c", "output": "walking"}],
    "ing",
    answers=["b"],
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "template"), [("bytes", networks.CHATML), ("metaspace", networks.NO_SYSTEM)]
)
def test_chat_reads_the_ids_of_the_template(family, template, tmp_path):
    model, laws = networks.model(tmp_path, "llama", family, template), eager(tmp_path)
    spec, turns = dataclasses.replace(SPEC, chat=True), ["walk", "a", "b c", "walking", "ing", "b"]

    def ids(header, turns):
        said = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(turns)]
        if template == networks.CHATML:
            said.insert(0, {"role": "system", "content": header})
        else:
            said[0]["content"] = f"{header}\n{turns[0]}"
        options = {"add_generation_prompt": len(turns) % 2 == 1, "return_dict": False}
        return model.tokenizer.apply_chat_template(said, **options)

    def output(header, turns):
        """Each of these outputs is one token, and the last `</s>` ends it."""
        own = ids(header, turns)
        end = len(own) - own[::-1].index(2)
        return taken(laws, own)[end - 2 : end]

    headers = list(spec.tasks.values())
    apart = [[output(h, turns[i : i + 2]).sum() for h in headers] for i in (0, 2)]
    whole = [[output(h, turns[: i + 2]).sum() for h in headers] for i in (0, 2)]
    for scoring, expected in (("separate", apart), ("whole", whole)):
        near(lt.pretrained.contributions(spec, model, scoring=scoring).outputs, expected)
        reading = lt.pretrained.read(spec, model, scoring=scoring)
        near(reading.posterior.probs[-1], softmax(np.sum(expected, axis=0)))
    best = headers[int(reading.posterior.dominant[-1])]
    near(reading.answers.log_dominant, output(best, turns)[:1])
    own = ids("Go.\n", turns[:1])  # The template's text, given as a header.
    assert ids_read(model, model.tokenizer.decode(own), "") == own
    with pytest.raises(ValueError, match="no chat template"):
        lt.pretrained.read(spec, networks.model(tmp_path / "plain"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("scoring", ["separate", "whole"])
def test_pairs_count_their_outputs_alone(scoring, tmp_path):
    model = networks.model(tmp_path, family="bytes")
    spec = dataclasses.replace(SPEC, template="Q: {input}\nA: {output}")
    pieces = ["Q: walk\nA:", " a\n", "Q: b c\nA:", " walking\n", "Q: ing\nA:"]
    headers = list(spec.tasks.values())

    def score(i):
        before = "".join(pieces[0 if scoring == "whole" else i - i % 2 : i])
        return model.log_probs([header + before for header in headers], [pieces[i]])[0]

    each = np.array([score(i) for i in range(5)])
    parts = lt.pretrained.contributions(spec, model, scoring=scoring)
    for found, expected in zip(parts, (each[0:4:2], each[1::2], each[4]), strict=True):
        near(found, expected)
    reading = lt.pretrained.read(spec, model, scoring=scoring)
    near(reading.posterior.probs, softmax(np.cumsum([0 * each[0], *each[1::2]], axis=0), axis=1))
    every = lt.pretrained.read(spec, model, scoring=scoring, evidence="all")
    near(every.posterior.probs[-1], softmax(each.sum(axis=0)))
    pooled = dataclasses.replace(spec, demonstrations=[], pool=spec.demonstrations)
    lesson = lt.pretrained.choose_demonstrations(pooled, model, "x", size=2, scoring=scoring)
    near(lesson.ambiguity, reading.posterior.probs[-1, 1])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_phi_compares_a_word_that_is_spelt_otherwise_at_the_opening(tmp_path):
    model, laws = networks.model(tmp_path), eager(tmp_path)
    reading = lt.pretrained.read(lt.pretrained.Spec({"none": ""}, ["a"], "x"), model)
    ids = model.tokenizer.convert_tokens_to_ids
    alone, later = (taken(laws, [1, *ids(x)]) for x in (["▁", "x"], ["▁a", "<0x0A>", "x"]))
    near(reading.phi, abs(alone.sum() - later[-1]))
