"""What a process of ours sets up for itself, where the library would leave it to the user."""

import gc
import os
import sys
from importlib import metadata

_QUICK = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
_MANY = "LMTHEORY_MANY_PROGRAMS"
"""Set in the environment, so that the report's workers compile as their parent does."""


def set_up(*, short: bool, needs_float64: bool = False, many_programs: bool = False) -> None:
    """Turn on the cache of programs, and float64 unless the device is a TPU.

    A TPU only imitates float64, and small probabilities can become 0 in it. So work that
    `needs_float64` moves from a TPU to the host's processor.

    Work that is `short` spends most of its time compiling. It takes XLA's older code generator,
    which is a third quicker and whose programs can be slower. Work that has `many_programs`, and
    runs each on small input, leaves most of them untuned too.
    """
    # XLA reads its flags once, and stops at one that it does not know.
    if short and "jax" not in sys.modules and metadata.version("jaxlib").startswith("0.10."):
        os.environ.setdefault("XLA_FLAGS", _QUICK)
    if many_programs and "jax" not in sys.modules:  # Otherwise the process is not ours.
        os.environ[_MANY] = "1"

    import jax
    import jax.extend

    from .._execution.compiling import tune_only_hot_programs
    from .._execution.programs import cache_programs

    cache_programs()
    # Tracing makes many short-lived objects, and lowering would record a stack for each operation.
    gc.set_threshold(50_000, 20, 100)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if jax.default_backend() == "tpu":
        if not needs_float64:
            return
        os.environ["JAX_PLATFORMS"] = "cpu"  # For the report's workers.
        jax.config.update("jax_platforms", "cpu")
        jax.extend.backend.clear_backends()
    jax.config.update("jax_enable_x64", True)
    if _MANY in os.environ and jax.default_backend() == "cpu":
        tune_only_hot_programs()
