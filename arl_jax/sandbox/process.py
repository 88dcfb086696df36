"""A confined process: its start, its pipes, the watch on it, and its end."""

import concurrent.futures
import contextlib
import functools
import glob
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import IO, Self

from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.sandbox import confinement
from arl_jax.sandbox.confinement import Limits

OPT_OUT = "ARL_JAX_UNSANDBOXED"
"""If this variable is 1, programs run unconfined where bubblewrap does not work."""

Folder = str | os.PathLike[str] | None
DEFAULT = Limits()

# The dot tells a sandbox that failed from a program that failed. It also cannot be
# written if the caller died before the sandbox was tied to it.
_ENTER = 'cd "$0" && printf . && exec "$@"'
_WATCH_SECONDS = 0.2


class Process:
  """A running program, from `start`. Leaving a `with` block closes it.

  Attributes:
    stdin: A pipe of bytes, with no buffer.
    stdout: Likewise. It carries the standard error too.
    exceeded: "memory" or "disk", if the program was killed for that; else "".
  """

  stdin: IO[bytes]
  stdout: IO[bytes]

  def __init__(
    self,
    argv: Sequence[str],
    folder: Folder,
    limits: Limits,
    readable: Sequence[str],
    bwrap: str | None,
  ) -> None:
    self.exceeded = ""
    self._folder = None if folder is None else os.path.realpath(folder)
    if self._folder and not os.path.isdir(self._folder):
      raise UsageError(f"The scratch folder {folder} does not exist. Make it first.")
    self._limits, self._first, self._pending = limits, 0, bytearray()
    self._started = concurrent.futures.Future[None]()
    # The kernel ends the sandbox with the thread that made it, so that thread must
    # last as long as the program, whatever becomes of the caller's.
    self._keeper = threading.Thread(
      target=self._keep, args=(argv, readable, bwrap), daemon=True
    )
    self._keeper.start()
    self._started.result()
    if (first := self.stdout.read(1)) != b".":
      said = (first + self.stdout.read()).decode(errors="replace").strip()
      self.close()
      raise InfrastructureError(f"The sandbox did not start: {said}")

  def _keep(
    self, argv: Sequence[str], readable: Sequence[str], bwrap: str | None
  ) -> None:
    with contextlib.ExitStack() as cleanup:
      try:
        if bwrap:
          self._confine(bwrap, argv, readable, cleanup)
        else:
          self._release(argv, cleanup)
      except Exception as error:
        self._started.set_exception(error)
        return
      self._started.set_result(None)
      ended = threading.Event()
      if self._first:
        threading.Thread(target=self._watch, args=(ended,), daemon=True).start()
      self._popen.wait()
      ended.set()

  def _spawn(self, argv: Sequence[str], home: str, *fds: int) -> None:
    self._popen = popen = subprocess.Popen(
      argv,
      bufsize=0,
      stdin=subprocess.PIPE,
      stdout=subprocess.PIPE,
      stderr=subprocess.STDOUT,
      env=confinement.environment(home),
      pass_fds=fds,
      start_new_session=True,
    )
    assert popen.stdin and popen.stdout
    self.stdin, self.stdout = popen.stdin, popen.stdout

  def _confine(
    self,
    bwrap: str,
    argv: Sequence[str],
    readable: Sequence[str],
    cleanup: contextlib.ExitStack,
  ) -> None:
    user = confinement.stranger()
    if self._folder and user is not None:
      owner = os.stat(self._folder)
      cleanup.callback(_give, self._folder, owner.st_uid, owner.st_gid)
      _give(self._folder, user, user)
    words = confinement.command(self._limits, self._folder, readable, user)
    words += ["/bin/sh", "-c", _ENTER, confinement.SCRATCH, *argv]
    reader, writer = os.pipe()
    with open(reader, "rb") as info:
      with open(writer, "wb"):
        self._spawn([bwrap, "--info-fd", str(writer), *words], "/tmp", writer)
      self._first = json.loads(info.read() or "{}").get("child-pid", 0)

  def _release(self, argv: Sequence[str], cleanup: contextlib.ExitStack) -> None:
    home = cleanup.enter_context(
      tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    )
    script = f"ulimit -d {self._limits.memory // 1024} 2>/dev/null; {_ENTER}"
    self._spawn(["/bin/sh", "-c", script, self._folder or home, *argv], home)
    cleanup.callback(self._kill_group)

  def _watch(self, ended: threading.Event) -> None:
    """Holds the totals to their limits; the kernel holds each process and file."""
    while not ended.wait(_WATCH_SECONDS):
      if _memory(self._first) > self._limits.memory:
        self.exceeded = "memory"
      elif self._folder and _overfull(self._folder, self._limits.disk):
        self.exceeded = "disk"
      if self.exceeded:
        self.kill()

  def _kill_group(self) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
      os.killpg(self._popen.pid, signal.SIGKILL)

  def write(self, data: bytes, seconds: float) -> None:
    """Sends all of `data`, or raises `TimeoutError` or `BrokenPipeError`."""
    deadline = time.monotonic() + seconds
    for at in range(0, len(data), select.PIPE_BUF):
      if not _ready(self.stdin, select.POLLOUT, deadline):
        raise TimeoutError
      self.stdin.write(data[at : at + select.PIPE_BUF])

  def read_until(self, end: bytes, seconds: float, limit: int = 2**24) -> bytes:
    """The output up to the next `end`, which is dropped.

    Raises:
      TimeoutError: It did not come in time.
      EOFError: The output ended, or passed `limit` bytes, before it came.
    """
    deadline, searched = time.monotonic() + seconds, 0
    while (at := self._pending.find(end, searched)) < 0:
      searched = max(0, len(self._pending) - len(end))
      if not _ready(self.stdout, select.POLLIN, deadline):
        raise TimeoutError
      if len(self._pending) > limit or not (chunk := self.stdout.read(2**16)):
        raise EOFError(self._pending[-500:].decode(errors="replace"))
      self._pending += chunk
    found = bytes(self._pending[:at])
    del self._pending[: at + len(end)]
    return found

  def poll(self) -> int | None:
    """The exit status, or `None` while it runs."""
    return None if self._keeper.is_alive() else self._popen.returncode

  def wait(self, timeout: float | None = None) -> int:
    """The exit status, once all its processes are gone, or else `TimeoutError`."""
    self._keeper.join(timeout)
    if (status := self.poll()) is None:
      raise TimeoutError
    return status

  def kill(self) -> None:
    """Kills the program and all that it started."""
    if self._popen.poll() is not None:
      return
    if not self._first:
      self._kill_group()
      return
    with contextlib.suppress(ProcessLookupError):
      os.kill(self._first, signal.SIGKILL)

  def close(self) -> None:
    """Kills it, waits for it, and closes the pipes."""
    self.kill()
    self.wait()
    self.stdin.close()
    self.stdout.close()

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *_: object) -> None:
    self.close()


def _ready(file: IO[bytes], event: int, deadline: float) -> bool:
  poller = select.poll()
  poller.register(file, event)
  left = deadline - time.monotonic()
  return left > 0 and bool(poller.poll(left * 1000))


def _give(folder: str, user: int, group: int) -> None:
  subprocess.run(["chown", "-RhP", f"+{user}:+{group}", folder], capture_output=True)


def _memory(first: int) -> int:
  """The bytes held by the processes of the sandbox whose process 1 is `first`."""
  kilobytes = 0
  with contextlib.suppress(OSError):
    # Until the sandbox is built, its /proc is the host's.
    if os.path.samefile(f"/proc/{first}/root/proc", "/proc"):
      return 0
  for path in glob.glob(f"/proc/{first}/root/proc/[0-9]*/status"):
    with contextlib.suppress(OSError), open(path, "rb") as status:
      sizes = re.findall(rb"\nRss(?:Anon|Shmem):\s+(\d+)", status.read())
      kilobytes += sum(map(int, sizes))
  return kilobytes * 1024


def _overfull(folder: str, limit: int) -> bool:
  """Whether a folder holds too much, or hides what it holds."""
  du = subprocess.run(["du", "-sk", folder], capture_output=True, env={})
  size = int(du.stdout.partition(b"\t")[0] or 0) * 1024
  return size > limit or b"Permission denied" in du.stderr


@functools.cache
def _fault(bwrap: str) -> str:
  """Why Python does not run under this bwrap, or "" if it does."""
  try:
    with Process([sys.executable, "-S", "-c", ""], None, DEFAULT, (), bwrap) as trial:
      said = trial.stdout.read().decode(errors="replace").strip()
      return f"Python failed in it: {said}" if trial.wait() else ""
  except (InfrastructureError, OSError) as error:
    return str(error)


def _bubblewrap() -> str | None:
  """The path of a bwrap that works, or `None` if the user goes without."""
  bwrap = shutil.which("bwrap")
  if bwrap and not _fault(bwrap):
    return bwrap
  if os.environ.get(OPT_OUT) == "1":
    return None
  problem = (
    f"which cannot run here. {_fault(bwrap)[:300].rstrip('.')}. It needs version 0.8 "
    "or later, and the right to make namespaces, which containers often withhold."
    if bwrap
    else "which is not on the PATH. On Debian or Ubuntu, run: sudo apt-get install "
    "bubblewrap."
  )
  raise UsageError(
    f"Model-written code runs under bubblewrap, {problem} To run it with your own "
    f"files and network open to it, pass --env.unsandboxed, or set {OPT_OUT}=1."
  )


def check() -> None:
  """Raises `UsageError` if bubblewrap does not work and the user has not opted out."""
  _bubblewrap()


def start(
  argv: Sequence[str],
  *,
  folder: Folder = None,
  limits: Limits = DEFAULT,
  readable: Sequence[str] = (),
) -> Process:
  """Starts a confined program, which lives until it is closed or its caller dies.

  Args:
    argv: The program and its arguments.
    folder: The scratch folder, which is its working directory. Give a folder to one
      sandbox at a time. By default it is an empty one in memory, which goes with it.
    limits: All but `seconds` and `output_bytes` apply.
    readable: More paths for it to read, beside the system's and Python's.

  Raises:
    UsageError: See `check`.
    InfrastructureError: The sandbox could not be built this time.
  """
  try:
    return Process(argv, folder, limits, readable, _bubblewrap())
  except OSError as error:
    raise InfrastructureError(f"The sandbox did not start: {error}") from error
