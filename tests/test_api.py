"""The public API as a whole."""

import inspect
import re
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import pytest

import lmtheory as lt

from . import api
from .families import coins


def test_the_reference_has_every_name_and_every_returned_class():
    pages = Path(__file__).parents[1].glob("docs/reference/*.md")
    listed = [x for page in pages for x in re.findall(r"::: (\S+)", page.read_text("utf-8"))]
    assert sorted(listed) == sorted([f"lmtheory.{x}" for x in lt.__all__] + api.results())
    assert set(lt.__all__) - set(api.exported(lt)) == set(api.NAMESPACES)


def test_public_functions_give_their_arguments_and_returns():
    for name, thing in api.public_things().items():
        if inspect.isfunction(thing):
            signature, doc = inspect.signature(thing), inspect.getdoc(thing)
            assert "Args:" in doc or not signature.parameters, name
            assert "Returns:" in doc or signature.return_annotation is None, name


def test_there_are_few_names_to_learn():
    assert len(api.public_things()) <= 280


def test_the_version_is_that_of_the_package():
    assert lt.__version__ == metadata.version("lmtheory")


def test_every_public_name_has_a_docstring():
    found = [x for module in api.MODULES.values() for x in api.exported(module).values()]
    assert [x for x in found if callable(x) and not x.__doc__] == []


def source():
    return lt.markov.Source([[0.9, 0.1], [0.3, 0.7]])


def transformer(key):
    return lt.nn.Transformer(2, 4, width=4, depth=1, heads=1, key=key)


TAKES_A_KEY = {
    "Language.sample": lambda key: coins().sample(key, 2, 3),
    "sample_prompts": lambda key: lt.sample_prompts(lt.zoo.einstein(), key, 2, 1),
    "ginc_prompts": lambda key: lt.zoo.ginc_prompts(key, 2, 1, 3),
    "Product.sample": lambda key: lt.paths.Product([[0.5, 0.5]]).sample(key, 2),
    "Source.sample": lambda key: source().sample(key, 2, 3),
    "couple": lambda key: lt.markov.couple(source(), key, 2, 2, 1, gap=1),
    "Transformer": transformer,
    "Transformer.sample": lambda key: transformer(jax.random.key(0)).sample(key, 2, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", TAKES_A_KEY.values(), ids=TAKES_A_KEY)
def test_every_key_is_read_in_one_way(call):
    with pytest.raises(TypeError, match=r"such as jax\.random\.key\(0\), not 3"):
        call(3)
    with pytest.raises(ValueError, match="must be one key"):
        call(jax.random.split(jax.random.key(3)))
    jax.tree.map(
        np.testing.assert_array_equal, call(jax.random.key(3)), call(jax.random.PRNGKey(3))
    )
