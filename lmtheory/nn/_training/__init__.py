"""Training, its records and its checkpoints."""
