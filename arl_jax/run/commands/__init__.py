"""The `play` and `export` commands."""
