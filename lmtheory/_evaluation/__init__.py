"""Few-shot prompts, their curves, and which strategy a model follows."""
