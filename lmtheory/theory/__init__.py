"""The theorems of Jiao et al. (2026) and Snoeck (2025), as checks that run."""
