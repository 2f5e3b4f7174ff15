"""Grammars as people write them, and the trees of their sentences."""
