"""How a command sets up its process on a TPU, which is imitated here."""

import os

import jax
import jax.extend
import pytest

from lmtheory._cli import process


@pytest.fixture
def settings(monkeypatch):
    """What `set_up` asks of JAX, none of which is done."""
    asked = {}
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax.config, "update", asked.__setitem__)
    monkeypatch.setattr(jax.extend.backend, "clear_backends", lambda: asked.update(restarted=True))
    return asked


@pytest.mark.parametrize("backend", ["cpu", "gpu", "tpu"])
def test_float64_is_turned_on_except_on_a_tpu(backend, settings, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    process.set_up(short=False)
    assert settings.get("jax_enable_x64", False) == (backend != "tpu")
    assert "jax_platforms" not in settings


def test_work_that_needs_float64_leaves_a_tpu_for_the_host(settings, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    process.set_up(short=False, needs_float64=True)
    assert (settings["jax_platforms"], os.environ["JAX_PLATFORMS"]) == ("cpu", "cpu")
    assert (settings["restarted"], settings["jax_enable_x64"]) == (True, True)
