"""Runs environments in processes of their own, so that a fault ends one episode."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from multiprocessing import connection
from typing import Any, NamedTuple

import cloudpickle

from arl_jax import consult
from arl_jax._utils import imports
from arl_jax.errors import UsageError
from arl_jax.hosted import worker
from arl_jax.hosted.base import HostedEnv
from arl_jax.hosted.worker import Fault, Question, Reset, Seen

Answer = Seen | Fault | UsageError

_SCRIPT = (
  "import sys; sys.path.insert(0, sys.argv[1]); from arl_jax.hosted import worker; "
  "worker.main(*map(int, sys.argv[2:]))"
)
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_SECONDS_TO_CLOSE = 10
_VARIABLES = {
  # Whatever an environment imports, it must not take the accelerator.
  "JAX_PLATFORMS": "cpu",
  "CUDA_VISIBLE_DEVICES": "",
  "PYTHONHASHSEED": "0",  # So that sets have the same order in every run.
}


class Recipe(NamedTuple):
  """How a worker makes its environment."""

  factory: Callable[..., HostedEnv]
  options: Mapping[str, Any]
  wrappers: Sequence[Callable[[HostedEnv], HostedEnv]] = ()

  def wrapped(self, env: HostedEnv) -> HostedEnv:
    """`env` with all the wrappers applied, in order."""
    return functools.reduce(lambda env, wrap: wrap(env), self.wrappers, env)

  def pickled(self) -> bytes:
    """The pickled factory, with any definitions from `__main__` that options name."""
    names = [x for x in _strings(self.options) if x.startswith("__main__:")]
    defined = {name.partition(":")[2]: imports.load(name) for name in names}
    return cloudpickle.dumps(functools.partial(_make, self, defined))


class Workers:
  """A pool with a process per slot, started on first use and again after a fault.

  Attributes:
    waited: The seconds spent waiting for answers.
  """

  def __init__(
    self,
    recipe: Recipe,
    *,
    constrained: bool,
    step_timeout: float,
    reset_timeout: float,
  ):
    """`constrained` says whether to ask for the legal commands."""
    self._setup = recipe.pickled(), constrained
    self._step_timeout, self._reset_timeout = step_timeout, reset_timeout
    self._running: dict[Hashable, _Process] = {}
    self.waited = 0.0
    weakref.finalize(self, _close, self._running)

  def send(self, requests: Mapping[Any, Reset | str]) -> None:
    """Starts a reset or a step in each of these slots, and returns at once."""
    for slot, request in requests.items():
      old = self._running.get(slot)
      if isinstance(request, Reset) and not (old and old.is_idle()):
        if old:
          old.kill()
        self._running[slot] = _Process(self._setup)
    for slot, request in requests.items():
      resets = isinstance(request, Reset)
      self._running[slot].send(
        request, self._reset_timeout if resets else self._step_timeout
      )

  def gather(self, slots: Iterable[Any]) -> dict[Any, Answer]:
    """The answers to what was sent to these slots."""
    waiting = {slot: self._running[slot] for slot in slots}
    answers = {}
    while waiting:
      now = time.monotonic()
      left = min(x.deadline for x in waiting.values()) - now
      # A child of a dead worker may hold its socket open, so death is polled for too.
      lines = [x.line for x in waiting.values()]
      connection.wait(lines, min(max(left, 0), 0.5))
      self.waited += time.monotonic() - now
      for slot, process in list(waiting.items()):
        if isinstance(answer := process.poll(), Question):
          process.send(_consulted(answer), process.timeout)  # Restarts its timeout.
        elif answer is not None:
          answers[slot] = answer
          del waiting[slot]
    return answers

  def close(self) -> None:
    """Closes the environments and stops the processes. `send` restarts them."""
    _close(self._running)


class _Process:
  """One worker and its child processes, in a process group of their own."""

  def __init__(self, setup: tuple[bytes, bool]):
    # A killed worker cannot remove its temporary files, so they are all in one folder.
    self._scratch = tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True)
    ours, theirs = socket.socketpair()
    with theirs:
      arguments = _ROOT, str(theirs.fileno()), str(os.getpid())
      self.process = subprocess.Popen(
        [sys.executable, "-P", "-c", _SCRIPT, *arguments],
        stdin=subprocess.DEVNULL,
        pass_fds=[theirs.fileno()],
        start_new_session=True,
        env=os.environ | _VARIABLES | {"TMPDIR": self._scratch.name},
      )
    self.line = connection.Connection(ours.detach())
    self._setup: Any = ([*sys.path, os.getcwd()], *setup)
    self.deadline = self.timeout = 0.0
    self._busy = self._blameless = self._killed = False

  def is_idle(self) -> bool:
    return not self._busy and self.process.poll() is None

  def send(self, message: Any, timeout: float) -> None:
    if not self._busy:
      # No action can have caused a fault in a reset, or a death between two steps.
      self._blameless = isinstance(message, Reset) or self.process.poll() is not None
    self._busy, self.timeout = True, timeout
    with contextlib.suppress(OSError):  # `poll` will find that it is dead.
      if self._setup:
        self.line.send(self._setup)
      self.line.send(message)
    self._setup, self.deadline = None, time.monotonic() + timeout

  def poll(self) -> Answer | Question | None:
    """The worker's message, if any. An answer that has arrived counts even if late."""
    dead, answer = self.process.poll() is not None, None
    if self.line.poll():
      try:
        answer = self.line.recv()
      except (EOFError, OSError):
        dead = True
    if answer is None and dead:
      self.kill()
      answer = Fault(worker.CRASH, f"Its process ended ({self.process.returncode}).")
    elif answer is None and time.monotonic() > self.deadline:
      self.kill()
      answer = Fault(worker.TIMEOUT, f"It gave no answer in {self.timeout:g} s.")
    if isinstance(answer, Fault) and self._blameless:
      answer = answer._replace(kind=worker.INFRASTRUCTURE)
    self._busy = answer is None or isinstance(answer, Question)
    return answer

  def kill(self) -> None:
    if not self._killed:  # Only once, since the process group id may be reused.
      with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(self.process.pid, signal.SIGKILL)
    self._killed = True
    self.process.wait()
    self.line.close()
    self._scratch.cleanup()


def _consulted(question: Question) -> Any:
  try:
    return consult.answer(question.request)
  except UsageError as error:
    return error


def _close(running: dict[Hashable, _Process]) -> None:
  idle = [x for x in running.values() if x.is_idle()]
  for process in idle:
    process.line.close()
  deadline = time.monotonic() + _SECONDS_TO_CLOSE
  for process in idle:
    with contextlib.suppress(subprocess.TimeoutExpired):
      process.process.wait(max(deadline - time.monotonic(), 0))
  while running:
    running.popitem()[1].kill()


def _make(recipe: Recipe, defined: Mapping[str, Any]) -> HostedEnv:
  vars(sys.modules["__main__"]).update(defined)
  return recipe.wrapped(recipe.factory(**recipe.options))


def _strings(value: Any) -> Iterator[str]:
  if isinstance(value, str):
    yield value
  elif isinstance(value, Mapping | list | tuple):
    for item in value.values() if isinstance(value, Mapping) else value:
      yield from _strings(item)
