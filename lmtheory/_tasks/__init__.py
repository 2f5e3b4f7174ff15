"""The built-in families, written on `lt.extend`."""
