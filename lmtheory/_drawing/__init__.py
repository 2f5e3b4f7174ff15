"""The figures that serve any table or result. Matplotlib is imported when one is drawn."""
