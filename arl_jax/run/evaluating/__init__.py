"""Tests on held-out tasks, their figures, and comparisons."""
