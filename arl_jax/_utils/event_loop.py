"""One event loop for a process's async environments and tools, in a thread of its own.

Plain code awaits a coroutine with `wait`. So wrappers, graders and commands need no
async form, and episodes that share the loop can share its clients.
"""

import asyncio
import concurrent.futures
import functools
import inspect
import os
import threading
from collections.abc import Awaitable
from typing import Any, TypeVar

from arl_jax.errors import UsageError

T = TypeVar("T")

_BEAT = 0.1  # Seconds between two checks that the loop is not blocked.


class NestedError(UsageError):
  """Code on the loop would wait for the loop."""


class _Loop:
  """The loop, with the task that each thread is waiting for."""

  def __init__(self) -> None:
    self.loop = asyncio.new_event_loop()
    # By default a few calls of `to_thread` would make all other episodes time out.
    self.loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(2**16))
    self.tasks: dict[int, Any] = {}
    self._blocked, self._due = 0.0, self.loop.time()
    self.loop.call_soon(self._beat)
    self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
    self.thread.start()

  def blocked(self) -> float:
    return self._blocked + max(self.loop.time() - self._due, 0)

  async def outcome(self, awaitable: Awaitable[Any], thread: int) -> tuple[Any, Any]:
    self.tasks[thread] = asyncio.current_task()
    try:
      return await awaitable, None
    except BaseException as error:  # A `SystemExit` would stop the loop.
      return None, error
    finally:
      del self.tasks[thread]

  def _beat(self) -> None:
    self._blocked, self._due = self.blocked(), self.loop.time() + _BEAT
    self.loop.call_at(self._due, self._beat)


_started, _starting = functools.cache(_Loop), threading.Lock()
os.register_at_fork(after_in_child=_started.cache_clear)


def _running() -> _Loop:
  with _starting:
    return _started()


def wait(value: T | Awaitable[T]) -> T:
  """The result of an awaitable, or any other value as it is.

  >>> wait(asyncio.sleep(0, "done")), wait("done")
  ('done', 'done')
  """
  if not inspect.isawaitable(value):
    return value
  running, thread = _running(), threading.get_ident()
  if thread == running.thread.ident:
    if inspect.iscoroutine(value):
      value.close()
    raise NestedError(
      "Async code cannot call plain code that waits for an async tool. Call it as in "
      "`await asyncio.to_thread(toolbox.run, action)`."
    )
  outcome = running.outcome(value, thread)
  result, error = asyncio.run_coroutine_threadsafe(outcome, running.loop).result()
  if error:
    raise error
  return result


def cancel(thread: threading.Thread) -> None:
  """Raises `asyncio.CancelledError` in what a thread is waiting for, if anything."""
  running = _running()
  if task := running.tasks.get(thread.ident or 0):
    running.loop.call_soon_threadsafe(task.cancel)


def blocked_seconds() -> float:
  """About how long, in all, coroutines have kept the loop from running others."""
  return _running().blocked()
