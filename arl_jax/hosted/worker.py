"""The main loop of a worker process. Each message is a pair of a slot and its content.

A worker with one slot plays in its main thread. A shared worker has a thread for each
slot, and those wait for their coroutines on one event loop.
"""

import asyncio
import contextlib
import functools
import os
import pickle
import queue
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from arl_jax import consult
from arl_jax._utils import event_loop
from arl_jax.errors import UsageError
from arl_jax.hosted import answers
from arl_jax.hosted.base import HostedEnv
from arl_jax.hosted.messages import LOST, Cancel, Consulted, Fault, Question, Reset

_MOST_BLOCKED = 0.25  # Of a timeout, for it to be the episode's own and not the loop's.


class _Slot:
  """One instance of the environment, which plays one episode after another."""

  def __init__(self, make: Callable[[], HostedEnv], constrained: bool):
    self._make, self._constrained = make, constrained
    self._env: HostedEnv | None = None
    self.cancelled: Fault | None = None

  def play(self, request: Reset | str, send: Callable[[bytes], None]) -> None:
    """Sends the pickled answer."""
    try:
      self._env = self._env or self._make()
      reply = pickle.dumps(answers.answer(self._env, request, self._constrained))
    except UsageError as error:
      reply = pickle.dumps(UsageError(str(error)))
    except (Exception, SystemExit, asyncio.CancelledError) as error:
      send(pickle.dumps(self.cancelled or answers.fault(error)))
      self.close()  # The next episode gets a fresh instance.
      return
    send(reply)

  def close(self) -> None:
    if (env := self._env) is not None:
      self._env = None
      with contextlib.suppress(Exception):
        event_loop.wait(env.close())


class _Threaded(_Slot):
  """A slot of a shared worker."""

  def __init__(self, send: Callable[[bytes], None], *arguments: Any):
    super().__init__(*arguments)
    self._inbox: queue.SimpleQueue[Reset | str | None] = queue.SimpleQueue()
    self._blocked = 0.0
    self.thread = threading.Thread(target=self._serve, args=(send,), daemon=True)
    self.thread.start()

  def put(self, message: Reset | str | Cancel | None) -> None:
    """`None` ends the thread."""
    blocked = event_loop.blocked_seconds()
    if not isinstance(message, Cancel):
      self.cancelled, self._blocked = None, blocked
      self._inbox.put(message)
      return
    self.cancelled = Fault.late(message.seconds)
    if blocked - self._blocked > _MOST_BLOCKED * message.seconds:
      self.cancelled = Fault(LOST, "Something blocked its worker's event loop.")
    event_loop.cancel(self.thread)

  def _serve(self, send: Callable[[bytes], None]) -> None:
    with contextlib.closing(self), contextlib.suppress(OSError):
      while (request := self._inbox.get()) is not None:
        self.play(request, send)


def serve(line: Connection, recipe: bytes, constrained: bool, shared: bool) -> None:
  """Serves requests until the line is closed."""
  # The trainer learns of this process's death when no one holds the line open.
  os.register_at_fork(after_in_child=line.close)
  asking, making, sending = (threading.Lock() for _ in range(3))
  results: queue.SimpleQueue[Consulted] = queue.SimpleQueue()

  def send(slot: Any, pickled: bytes) -> None:
    with sending:
      line.send((slot, pickled))

  def ask_parent(request: Any) -> Any:
    with asking:
      send(None, pickle.dumps(Question(request)))
      (result,) = results.get() if shared else line.recv()[1]
    if isinstance(result, Exception):
      raise result
    return result

  load = functools.cache(pickle.loads)

  def make() -> HostedEnv:
    with making:
      return load(recipe)()

  consult.route(ask_parent)
  only, threads = _Slot(make, constrained), dict[Any, _Threaded]()
  with contextlib.closing(only), contextlib.suppress(EOFError, ConnectionError):
    while True:
      slot, message = line.recv()
      if isinstance(message, Consulted):
        results.put(message)
      elif not shared:
        only.play(message, functools.partial(send, slot))
      else:
        if slot not in threads:
          threads[slot] = _Threaded(functools.partial(send, slot), make, constrained)
        threads[slot].put(message)
  for each in threads.values():
    event_loop.cancel(each.thread)
    each.put(None)
  for each in threads.values():
    each.thread.join()
