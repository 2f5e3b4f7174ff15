"""Bytes on disk: atomic writes, the saved container, and text in any encoding."""
