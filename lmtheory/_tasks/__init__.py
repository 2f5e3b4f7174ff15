"""Families of laws q(token | history, task), and the kernels that score them."""
