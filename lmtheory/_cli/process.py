"""What a process of ours sets up for itself, where the library would leave it to the user."""

import os
import sys
from importlib import metadata

_QUICK = "--xla_cpu_use_fusion_emitters=false"


def set_up(*, short: bool) -> None:
    """Turn on float64 and the cache of programs.

    Work that is `short` spends most of its time compiling. It takes XLA's older code generator,
    which is a third quicker and whose programs can be slower.
    """
    # XLA reads its flags once, and stops at one that it does not know.
    if short and "jax" not in sys.modules and metadata.version("jaxlib").startswith("0.10."):
        os.environ.setdefault("XLA_FLAGS", _QUICK)

    import jax

    from .._execution.programs import cache_programs

    jax.config.update("jax_enable_x64", True)
    cache_programs()
