"""How work on tasks is cut to fit the memory and the devices. Nothing here knows of tokens."""
