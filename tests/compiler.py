"""Most of a test's time is compilation, so programs are shared and their code is not tuned.

XLA's passes on the program, which decide how it rounds and what memory it takes, all still run.
The notebooks, and the commands that a test starts without `UNTUNED`, have the default compiler.
"""

import gc
import os
from pathlib import Path

import jax

# XLA stops at a flag that it does not know, so these are kept to the version that has them.
QUICK = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
HAS_FLAGS = jax.__version_info__[:2] == (0, 10)
UNTUNED = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"} | ({"XLA_FLAGS": QUICK} if HAS_FLAGS else {})
"""The environment that does the same for a subprocess."""
LONG_RUN = 500
"""The steps from which training is tuned."""


def share_programs():
    """One cache for this process, the other workers and every subprocess."""
    settings = {
        "jax_compilation_cache_dir": str(Path(__file__).parents[1] / ".pytest_cache" / "jax"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)


def compile_quickly():
    tune(False)
    # Tracing makes many short-lived objects, and lowering records pytest's deep stack for each.
    gc.set_threshold(50_000, 20, 100)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if HAS_FLAGS and "XLA_FLAGS" not in os.environ:
        os.environ["XLA_FLAGS"] = QUICK
        jax.jit(lambda: 0)()  # XLA reads its flags once.
        del os.environ["XLA_FLAGS"]


def tune(on):
    jax.config.update("jax_disable_most_optimizations", not on)


def tune_long_training():
    """A long run's steps repay tuning, and the programs that measure the model do not."""
    from lmtheory.nn._training.run import Run

    def advance(run, stop, plain=Run.advance):
        before = not jax.config.read("jax_disable_most_optimizations")
        tune(before or run._losses.shape[-1] >= LONG_RUN)
        try:
            return plain(run, stop)
        finally:
            tune(before)

    Run.advance = advance
