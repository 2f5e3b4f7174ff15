"""What a process of ours sets up for itself, where the library would leave it to the user."""

import os
import sys
from importlib import metadata

_QUICK = "--xla_cpu_use_fusion_emitters=false"


def set_up(*, short: bool, needs_float64: bool = False) -> None:
    """Turn on the cache of programs, and float64 unless the device is a TPU.

    A TPU only imitates float64, and small probabilities can become 0 in it. So work that
    `needs_float64` moves from a TPU to the host's processor.

    Work that is `short` spends most of its time compiling. It takes XLA's older code generator,
    which is a third quicker and whose programs can be slower.
    """
    # XLA reads its flags once, and stops at one that it does not know.
    if short and "jax" not in sys.modules and metadata.version("jaxlib").startswith("0.10."):
        os.environ.setdefault("XLA_FLAGS", _QUICK)

    import jax
    import jax.extend

    from .._execution.programs import cache_programs

    cache_programs()
    if jax.default_backend() == "tpu":
        if not needs_float64:
            return
        os.environ["JAX_PLATFORMS"] = "cpu"  # For the report's workers.
        jax.config.update("jax_platforms", "cpu")
        jax.extend.backend.clear_backends()
    jax.config.update("jax_enable_x64", True)
