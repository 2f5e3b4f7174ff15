"""The one Bayes reader, of steps of any kind."""
