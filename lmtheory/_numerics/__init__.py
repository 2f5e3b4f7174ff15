"""Log-space arithmetic, probability tables, random draws and limits."""
