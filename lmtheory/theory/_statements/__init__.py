"""The papers' statements, each with the cases that it is tried on."""
