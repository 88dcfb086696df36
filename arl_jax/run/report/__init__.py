"""One HTML file that shows what runs did, and needs nothing else to be opened."""

from arl_jax.run.report.page import write

__all__ = ["write"]
