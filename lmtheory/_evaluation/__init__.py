"""Predictors other than the Bayes reader, and the ways to hold one against it."""
