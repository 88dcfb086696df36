"""Runs model-written programs under bubblewrap. See docs/sandbox.md."""

from arl_jax.sandbox.commands import Result, python, run, shell
from arl_jax.sandbox.process import OPT_OUT, Process, check, start
from arl_jax.sandbox.walls import Limits

__all__ = [
  "OPT_OUT",
  "Limits",
  "Process",
  "Result",
  "check",
  "python",
  "run",
  "shell",
  "start",
]
