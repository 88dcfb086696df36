"""Asks math-verify whether two formulas are equal, in a process that can be stopped.

math-verify's own time limit is a Python signal handler. That works only in the main
thread, and does not run until an operation on huge integers has ended.
"""

import atexit
import contextlib
import json
import os
import pathlib
import subprocess
import sys
import threading

from arl_jax.errors import InfrastructureError

CPU_SECONDS = 1.5
MAX_MEMORY = 2**31


class _Server:
  """The server process. It starts on the first request, and stops at exit."""

  def __init__(self) -> None:
    self.forget()

  def forget(self) -> None:
    self._lock = threading.Lock()
    self._process: subprocess.Popen[bytes] | None = None

  def equal(self, predicted: str, gold: str) -> bool:
    """Whether two LaTeX formulas are equal. False if that takes over `CPU_SECONDS`."""
    with self._lock:
      reply = b""
      try:
        if self._process is None or self._process.poll() is not None:
          self.stop()
          self._process = _start()
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
          self._process.stdin.write(json.dumps([predicted, gold]).encode() + b"\n")
          self._process.stdin.flush()
          reply = self._process.stdout.readline()
      finally:
        # After an interruption, a late reply would be taken for the next request's.
        if not reply:
          self.stop()
    if not reply:
      raise InfrastructureError(
        "math-verify's process ended. Check that `import math_verify` works."
      )
    return reply == b"1\n"

  def stop(self) -> None:
    if process := self._process:
      self._process = None
      with contextlib.suppress(BrokenPipeError), process:
        process.terminate()


def _start() -> subprocess.Popen[bytes]:
  script = pathlib.Path(__file__).with_name("symbolic_server.py")
  return subprocess.Popen(
    # Without -P, the script's neighbours would hide modules of the standard library.
    [sys.executable, "-P", script, str(CPU_SECONDS), str(MAX_MEMORY)],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
  )


_SERVER = _Server()
atexit.register(_SERVER.stop)
os.register_at_fork(after_in_child=_SERVER.forget)

equal = _SERVER.equal
