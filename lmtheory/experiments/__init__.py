"""One function for each experiment. Each returns a table, as a dict of NumPy columns."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
