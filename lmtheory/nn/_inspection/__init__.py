"""Looking inside a model: edits, patching, probes and steering."""
