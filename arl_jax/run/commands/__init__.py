"""`play`, `replay` and `export`."""
