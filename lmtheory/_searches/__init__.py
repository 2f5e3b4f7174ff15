"""Exact searches over histories, states and demonstrations."""
