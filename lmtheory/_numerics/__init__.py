"""Arithmetic on probabilities and their logs, and random draws."""
