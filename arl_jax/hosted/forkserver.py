"""Makes workers cheaply, as forks of one small process that has done their imports.

That process also ends the workers, with their children and their temporary files, when
the trainer closes it or dies. The trainer itself holds the weights, the tasks and JAX's
threads, so it is never forked.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

from arl_jax.errors import UsageError, first_line
from arl_jax.hosted import worker
from arl_jax.hosted.recipe import Recipe

SECONDS_TO_CLOSE = 10
"""How long workers get to close their environments."""

_SCRIPT = (
  "import sys; sys.path.insert(0, sys.argv[1]); from arl_jax.hosted import forkserver; "
  "forkserver.main(int(sys.argv[2]))"
)
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_VARIABLES = {
  # Whatever an environment imports, it must not take the accelerator.
  "JAX_PLATFORMS": "cpu",
  "CUDA_VISIBLE_DEVICES": "",
  "PYTHONHASHSEED": "0",  # So that sets have the same order in every run.
}
_STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class ForkServer:
  """The trainer's end. A method raises `EOFError` or `ConnectionError` if it died."""

  def __init__(self, recipes: Sequence[Recipe], constrained: bool):
    pickled = [x.pickled() for x in recipes]
    ours, theirs = socket.socketpair()
    with theirs:
      self._process = subprocess.Popen(
        [sys.executable, "-P", "-c", _SCRIPT, _ROOT, str(theirs.fileno())],
        stdin=subprocess.DEVNULL,
        pass_fds=[theirs.fileno()],
        start_new_session=True,
        env=os.environ | _VARIABLES,
      )
    self._line, self._pids = Connection(ours.detach()), set[int]()
    modules = [name for x in recipes for name in x.modules()]
    self._line.send(([*sys.path, os.getcwd()], modules, pickled, constrained))
    if error := self._line.recv():
      self.close()
      raise UsageError(error)

  def fork(self, recipe: int, shared: bool, line: socket.socket) -> int:
    """Starts a worker on a socket, in a process group of its own. Returns its pid."""
    self._line.send(("fork", recipe, shared))
    reduction.send_handle(self._line, line.fileno(), self._process.pid)
    if isinstance(pid := self._line.recv(), OSError):
      raise pid
    self._pids.add(pid)
    return pid

  def end(self, pid: int, seconds: float) -> int | None:
    """Gives a worker so long to exit, and kills its group. Returns its exit code."""
    self._pids.remove(pid)
    try:
      self._line.send(("end", pid, seconds))
      return self._line.recv()
    except (EOFError, OSError):
      _kill(pid)
      return None

  def close(self) -> None:
    """Ends all workers, each within `SECONDS_TO_CLOSE`."""
    self._line.close()
    if self._process.wait():
      for pid in self._pids:
        _kill(pid)


def main(descriptor: int) -> None:
  """The server. It returns when its line is closed, and so does a finished worker."""
  # A scheduler signals every process, and this one must stay to clean up.
  handlers = [signal.signal(number, signal.SIG_IGN) for number in _STOPS]
  line, scratch, trainer = Connection(descriptor), dict[int, str](), os.getppid()
  with contextlib.suppress(EOFError, ConnectionError):
    sys.path[:], modules, recipes, constrained = line.recv()
    line.send(_import(modules))
    gc.freeze()  # Or a worker's collector would write to every shared page.
    while True:
      command, first, second = line.recv()
      if command == "end":
        line.send(_end(first, scratch.pop(first), time.monotonic() + second))
        continue
      with Connection(reduction.recv_handle(line)) as theirs:
        try:
          folder, pid = tempfile.mkdtemp(prefix=""), os.fork()
        except OSError as error:
          line.send(error)
          continue
        if not pid:
          line.close()
          _become_worker(theirs, folder, handlers)
          threading.Thread(target=_end_with, args=(trainer,), daemon=True).start()
          worker.serve(theirs, recipes[first], constrained, second)
          return
      scratch[pid] = folder
      line.send(pid)
  deadline = time.monotonic() + SECONDS_TO_CLOSE
  for pid, folder in scratch.items():
    _end(pid, folder, deadline)


def _import(modules: Sequence[str]) -> str:
  """Returns what went wrong, if anything."""
  for name in modules:
    try:
      importlib.import_module(name)
    except Exception as error:
      return f"Cannot import {name!r} ({first_line(error)}). Check worker_imports."
  return ""


def _become_worker(line: Connection, folder: str, handlers: Sequence[Any]) -> None:
  os.setsid()
  os.set_inheritable(line.fileno(), False)
  for number, handler in zip(_STOPS, handlers, strict=True):
    signal.signal(number, handler)
  # A killed worker cannot remove its temporary files, so they are all in one folder.
  os.environ["TMPDIR"] = tempfile.tempdir = folder
  faulthandler.enable()
  if random := sys.modules.get("numpy.random"):  # Or all workers would draw alike.
    random.seed()


def _end_with(trainer: int) -> None:
  """Ends a hung worker and its children, if the server has died with the trainer."""
  with contextlib.suppress(ProcessLookupError, PermissionError):
    while True:
      time.sleep(2)
      os.kill(trainer, 0)
  time.sleep(SECONDS_TO_CLOSE)
  _kill(0)


def _end(pid: int, folder: str, deadline: float) -> int:
  while not (ended := os.waitpid(pid, os.WNOHANG))[0] and time.monotonic() < deadline:
    time.sleep(0.005)
  if not ended[0]:
    os.kill(pid, signal.SIGKILL)  # It may not lead a group yet.
  _kill(pid)
  ended = ended if ended[0] else os.waitpid(pid, 0)
  shutil.rmtree(folder, ignore_errors=True)
  return os.waitstatus_to_exitcode(ended[1])


def _kill(group: int) -> None:
  with contextlib.suppress(ProcessLookupError, PermissionError):
    os.killpg(group, signal.SIGKILL)
