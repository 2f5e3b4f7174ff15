"""The transformer: its layers, its one forward pass and its sites."""
