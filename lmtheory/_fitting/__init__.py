"""Fitting a language to text or to a model."""
