"""`lmtheory report`: which experiments run, where, what is kept of them, and the page."""
