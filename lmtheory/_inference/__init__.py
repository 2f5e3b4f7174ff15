"""The Bayes reader: `Language`, and what it returns."""
