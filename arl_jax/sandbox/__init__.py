"""Runs model-written programs under bubblewrap. See docs/reference/sandbox.md."""

from arl_jax.sandbox.commands import Result, python, run, shell
from arl_jax.sandbox.confinement import Limits
from arl_jax.sandbox.process import OPT_OUT, Process, check, start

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
