"""Evaluation on held-out tasks, its metrics, and comparisons of runs."""
