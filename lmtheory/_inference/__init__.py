"""The Bayes reader of a mixture of tasks, and the measurements made against it."""
