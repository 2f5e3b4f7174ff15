"""The fast solvers that any process may name."""
