"""The search for a counterexample: drawing cases, judging them, and shrinking a witness."""
