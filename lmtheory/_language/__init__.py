"""The face of the reader for text: `Language`, and what it returns."""
