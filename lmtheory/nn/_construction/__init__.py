"""The memorising transformer of Jiao et al. (2026), built and not trained."""
