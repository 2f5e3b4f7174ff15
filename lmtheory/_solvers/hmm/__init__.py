"""The solver of hidden Markov models."""
