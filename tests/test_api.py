"""The public API as a whole."""

from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import pytest
import typer

import lmtheory as lt
from docs import build_reference as reference
from lmtheory._cli.app import app

from .families import coins


def public_things():
    return {
        f"{prefix}.{name}": thing
        for prefix, module in reference.MODULES.items()
        for name, thing in reference.exported(module).items()
    }


def public_api():
    for name, thing in public_things().items():
        yield name + (reference.arguments(thing) if callable(thing) else f" = {thing!r}")
        for member in sorted(reference.members(thing)) if isinstance(thing, type) else []:
            yield f"{name}.{reference.usage(thing, member)}"
    for name, command in typer.main.get_command(app).commands.items():
        yield f"lmtheory {name} " + " ".join(each.opts[0] for each in command.params)


def test_the_public_names_and_signatures_are_the_listed_ones():
    """So that every change shows in a diff. `test_promises` says which changes are allowed."""
    listed = (Path(__file__).parent / "data" / "api.txt").read_text("utf-8").splitlines()
    assert list(public_api()) == listed


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "Run docs/build_reference.py."
    assert set(lt.__all__) - set(reference.exported(lt)) == set(reference.NAMESPACES)


def test_every_returned_class_is_exported():
    assert reference.unexported() == {}
    assert isinstance(coins().sample(jax.random.key(0), 1, 1), lt.Sample)


def test_the_version_is_that_of_the_package():
    assert lt.__version__ == metadata.version("lmtheory")


def test_every_public_name_has_a_docstring():
    found = [
        x for module in reference.MODULES.values() for x in reference.exported(module).values()
    ]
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
