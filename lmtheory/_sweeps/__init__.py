"""A function over a grid of settings, with each result kept on disk."""
