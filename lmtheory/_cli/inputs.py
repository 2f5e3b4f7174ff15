"""The languages and files that a command names."""

import sys
from pathlib import Path

import numpy as np
from jaxtyping import Int

from .. import zoo
from .._io.sequences import read_sequences
from .._language.language import Language
from .._text.names import quote, suggest

_BUILT_IN = {
    "arithmetic": zoo.arithmetic,
    "bayes_net": zoo.bayes_net,
    "dyck": zoo.dyck,
    "einstein": zoo.einstein,
    "even": zoo.even,
    "ginc": zoo.ginc,
    "golden_mean": zoo.golden_mean,
    "layered_grammar": zoo.layered_grammar,
    "markov_pool": zoo.markov_pool,
    "mess3": zoo.mess3,
    "random_hierarchy": zoo.random_hierarchy,
    "regbench": zoo.regbench,
    "rrxor": zoo.rrxor,
    "tom_quantum": zoo.tom_quantum,
    "zero_one_random": zoo.zero_one_random,
}


def open_language(source: str) -> Language:
    if source in _BUILT_IN:
        return _BUILT_IN[source]()
    if not Path(source).expanduser().exists():
        raise ValueError(
            f"{quote(source)} is neither a file nor a built-in language. "
            + suggest(source, _BUILT_IN)
        )
    from .._io.files import load  # It imports every class that a file can hold.

    language = load(source)
    if not isinstance(language, Language):
        raise ValueError(f"{source} holds a {type(language).__name__}, not a Language.")
    return language


def open_sequences(file: str, language: Language) -> list[Int[np.ndarray, " time"]]:
    if file == "-":
        return read_sequences(sys.stdin.buffer, "standard input", language)
    with Path(file).expanduser().open("rb") as stream:
        return read_sequences(stream, file, language)
