"""A self-contained HTML report on one or more runs."""

from arl_jax.run.report.page import write

__all__ = ["write"]
