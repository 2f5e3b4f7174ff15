"""Languages whose tokens are characters."""

import io
import json
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmtheory as lt
from lmtheory._cli import posterior
from lmtheory._io.sequences import read_sequences

from .families import assert_close

LETTERS, LAW = ["a", "b", " ", "\n"], [0.1, 0.2, 0.3, 0.4]
FILE = """
family = "ngram"
order = 1
vocabulary = ["a", "b", " "]

[tasks.only]
initial." " = 1
transitions.a = { b = 0.75, " " = 0.25 }
transitions."ba" = 1
transitions." " = { a = 0.5, " " = 0.5 }
"""


def letters(vocabulary=LETTERS, **options):
    return lt.Language(lt.NGramTasks([LAW]), vocabulary=vocabulary, **options)


def test_a_space_among_the_tokens_makes_them_characters():
    language = letters()
    assert language.unit == "characters"
    assert_close(language.log_prob(" ab\r\n"), np.log(LAW).sum())
    assert language.decode(language.encode(["a b", " "])) == ["a b", " "]
    with pytest.raises(ValueError, match=r"one text or 3 texts.*''\.join"):
        language.encode(list("a b"))
    with pytest.raises(ValueError, match=r"Unknown token '\\t' at position 1"):
        language.encode("a\tb")


@given(st.lists(st.integers(0, 3)), st.sampled_from([LETTERS, ["é", "\t", "<eos>", ">"]]))
def test_what_is_written_is_read_back(ids, vocabulary):
    language = letters(vocabulary)
    assert language.encode(language.decode(ids)).tolist() == ids


def test_white_space_that_is_no_token_is_layout():
    assert letters(list("ACGT"), unit="characters").encode("CG C\nGA").tolist() == [1, 2, 1, 2, 0]
    with pytest.raises(ValueError, match='unit="characters"'):
        letters(list("ACGT")).encode("CGCGA")


def test_a_prompt_gains_no_spaces():
    language = lt.Language(lt.Delimited(lt.NGramTasks([LAW]), every=3), vocabulary=LETTERS)
    assert language.decode(lt.Prompt([("a ", "b"), (["b", "a"], " ")], "a")) == "a b;ba ;a"
    world = lt.paths.World(language, lt.paths.Product([[1.0]]))
    assert world.as_language(query_length=2).decode("a b;") == "a b;"


def test_the_unit_outlasts_files_pickles_and_jit(tmp_path):
    words, characters = (letters(list("ACGT"), unit=unit) for unit in ("words", "characters"))
    through = jax.jit(lambda language: language)
    for language, text in (words, "A C"), (characters, "AC"), (letters(), "ab"):
        lt.save(language, tmp_path / "language.safetensors")
        loaded = lt.load(tmp_path / "language.safetensors")
        for same in loaded, pickle.loads(pickle.dumps(language)), through(language):
            assert same.decode([0, 1]) == text


@pytest.mark.parametrize("options", [{}, {"max_vocab": 4}])
def test_the_language_of_a_source_reads_and_writes_as_it_does(options):
    text = "to be, or\nnot to be"
    source = lt.markov.Source.from_text(text, 1, **options)
    language, ids = source.as_language(), source.encode(text)
    np.testing.assert_array_equal(language.encode(text), ids)
    assert language.decode(ids) == source.decode(ids)
    np.testing.assert_array_equal(language.encode(language.decode(ids)), ids)
    np.testing.assert_array_equal(lt.markov.Source.from_predictor(language, 0).encode(text), ids)


@pytest.mark.parametrize(
    ("vocabulary", "options", "message"),
    [
        (["a", "b", "c", "the"], {"unit": "characters"}, "'the', which is not one of the text's"),
        (["a", "b", " ", "<U+0020>"], {}, "' ' 2 times"),
        (LETTERS, {"unit": "words"}, "blank"),
        (LETTERS, {"unit": "letters"}, "unit"),
    ],
)
def test_a_vocabulary_that_does_not_fit_its_unit_is_refused(vocabulary, options, message):
    with pytest.raises(ValueError, match=message):
        letters(vocabulary, **options)


@pytest.mark.parametrize("lines", ["  ab\n\n \n", '{"text": "  ab"}\n{"text": " "}\n'])
def test_files_are_read_by_characters_with_their_spaces(tmp_path, capsys, lines):
    (tmp_path / "letters.toml").write_text(FILE)
    (tmp_path / "texts").write_text(lines)
    posterior.run(str(tmp_path / "letters.toml"), str(tmp_path / "texts"), as_json=True)
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [answer["length"] for answer in answers] == [4, 1]
    assert_close([answer["log_evidence"] for answer in answers], np.log([0.5 * 0.5 * 0.75, 1]))


def test_json_after_a_comment_is_not_read_as_its_characters():
    language = lt.markov.Source.from_text("abc", 0, max_vocab=2).as_language()
    with pytest.raises(ValueError, match=r"line 1.*JSON"):
        read_sequences(io.BytesIO(b'// texts\n{"text": "a"}\n'), "standard input", language)


def test_a_hand_written_language_names_its_unit_and_its_delimiter(tmp_path):
    spec = {"family": "ngram", "order": 0, "vocabulary": ["0", "1"], "unit": "characters"}
    spec |= {"delimiter": "\n", "delimited": {"every": 2}, "tasks": {"a": {"transitions": [1, 0]}}}
    (tmp_path / "bits.json").write_text(json.dumps(spec))
    assert lt.load(tmp_path / "bits.json").decode(lt.Prompt([("0", "1")], "1")) == "01\n1"
