"""Anything that predicts the next token: calling one safely, KL, and the counting baselines."""
