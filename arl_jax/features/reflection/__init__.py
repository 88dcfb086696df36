"""Several attempts at a task, with a reflection between them (arXiv:2303.11366)."""
