"""Runs a sandboxed program to completion, and captures a bounded part of its output."""

import os
import select
import selectors
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from arl_jax.sandbox.confinement import Limits
from arl_jax.sandbox.process import DEFAULT, Folder, Process, start

_CUT = b"\n[... cut ...]\n"


class Result(NamedTuple):
  """How a program ended.

  Attributes:
    output: Its standard output and error, as valid text within `output_bytes`.
    status: Its exit status, which is not 0 if it was killed.
    timed_out: Whether it was killed at the time limit.
    truncated: Whether the middle of the output was cut. The cut is marked.
    exceeded: "memory" or "disk", if it was killed for that; else "".
  """

  output: str
  status: int
  timed_out: bool = False
  truncated: bool = False
  exceeded: str = ""


def shorten(data: bytes, limit: int) -> tuple[str, bool]:
  """Valid text of at most `limit` bytes, and whether its middle was cut."""
  data = data.decode(errors="replace").encode()
  if len(data) <= limit:
    return data.decode(), False
  half = max(0, limit - len(_CUT)) // 2
  kept = data[:half] + _CUT[:limit] + data[len(data) - half :]
  return kept.decode(errors="ignore"), True


def _exchange(process: Process, data: bytes, limit: int, deadline: float) -> bytes:
  """Feeds and drains a process, and keeps `limit` bytes of each end of its output."""
  output, unsent = bytearray(), memoryview(data)
  with selectors.DefaultSelector() as selector:
    selector.register(process.stdin, selectors.EVENT_WRITE)
    selector.register(process.stdout, selectors.EVENT_READ)
    while (left := deadline - time.monotonic()) > 0:
      for key, _ in selector.select(left):
        if key.fileobj is process.stdout:
          if not (chunk := process.stdout.read(2**16)):
            return bytes(output)
          output += chunk
          del output[limit:-limit]
          continue
        try:
          unsent = unsent[os.write(key.fd, unsent[: select.PIPE_BUF]) :]
        except BrokenPipeError:
          unsent = unsent[:0]
        if not unsent:
          selector.unregister(process.stdin)
          process.stdin.close()
  return bytes(output)


def run(
  argv: Sequence[str],
  *,
  folder: Folder = None,
  stdin: str | bytes = "",
  limits: Limits = DEFAULT,
  readable: Sequence[str] = (),
) -> Result:
  """Runs a program on `stdin`, and leaves no process behind. See `start`."""
  data = stdin.encode(errors="replace") if isinstance(stdin, str) else stdin
  with start(argv, folder=folder, limits=limits, readable=readable) as process:
    deadline, timed_out = time.monotonic() + limits.seconds, False
    output = _exchange(process, data, limits.output_bytes, deadline)
    try:
      process.wait(max(0, deadline - time.monotonic()))
    except TimeoutError:
      timed_out = True
  text, truncated = shorten(output, limits.output_bytes)
  return Result(text, process.wait(), timed_out, truncated, process.exceeded)


def python(
  code: str,
  *,
  folder: Folder = None,
  limits: Limits = DEFAULT,
  readable: Sequence[str] = (),
) -> Result:
  """Runs Python source, with this interpreter and its packages, and no input."""
  argv = [sys.executable, "-"]
  return run(argv, folder=folder, stdin=code, limits=limits, readable=readable)


def shell(
  command: str,
  folder: Folder = None,
  *,
  limits: Limits = DEFAULT,
  readable: Sequence[str] = (),
) -> Result:
  """Runs a bash command, with no input."""
  # An argument could hold neither a long command nor a zero byte.
  argv = ["bash", "-c", 'eval "$(cat)"']
  return run(argv, folder=folder, stdin=command, limits=limits, readable=readable)
