"""What a process states and what a solver does. `lt.extend` exports it."""
