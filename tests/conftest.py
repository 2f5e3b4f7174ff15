"""Every test runs in float64 unless it asks otherwise, with strict rank and dtype promotion."""

import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from lmtheory._numerics.logspace import with_x64

from . import compiler
from .tiers import pytest_addoption, pytest_collection_modifyitems  # noqa: F401

compiler.share_programs()
compiler.compile_quickly()
compiler.tune_long_training()
# For the workers. The idle threads of PyTorch and OpenBLAS spin, on another worker's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(params=[np.float64, np.float32], ids=["float64", "float32"])
def dtype(request):
    with with_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def float32():
    with with_x64(False):
        yield


@pytest.fixture
def default_settings():
    """JAX's settings as a user has them. What the test changes is put back."""
    defaults = {
        "jax_enable_x64": False,
        "jax_numpy_rank_promotion": "allow",
        "jax_numpy_dtype_promotion": "standard",
    }
    before = {name: getattr(jax.config, name) for name in defaults}
    for name, value in defaults.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture(autouse=True)
def _tune_where_it_pays(request):
    compiler.tune(request.node.get_closest_marker("heavy") is not None)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each program holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that grows by one with every XLA compilation."""
    events = []

    def listen(event, duration, **kwargs):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    # Before JAX 0.8 a listener cannot be removed by a public call. It does no harm.
    getattr(jax.monitoring, "unregister_event_duration_listener", id)(listen)
