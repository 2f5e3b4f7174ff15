"""Intervals, means over seeds, and weights on a simplex."""
