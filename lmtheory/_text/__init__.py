"""Tokens, padding, vocabularies and prompts."""
