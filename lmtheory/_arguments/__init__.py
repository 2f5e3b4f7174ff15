"""From what users pass to checked arrays, and the modules that hold them as parameters."""
