"""Exact Bayesian inference about prompts, in JAX.

The public names are listed in `__init__.pyi` and imported on first use, so that the command line
starts without waiting for JAX.
"""

import lazy_loader

from . import _forking  # noqa: F401  It must be there to see a fork.

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
