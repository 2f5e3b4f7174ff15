"""Probabilistic context-free grammars, and their exact prefix parser."""
