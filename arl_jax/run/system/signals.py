"""Defers Ctrl-C and SIGTERM until a checkpoint is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from arl_jax._utils import interrupts


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
  """Records the two signals in the yielded list, and raises the first on exit.

  A second Ctrl-C acts at once. Outside the main thread, no signal is deferred.
  """
  received, before = interrupts.received, dict[int, Any]()

  def note(number: int, _: object) -> None:
    received.append(number)
    signal.signal(signal.SIGINT, before[signal.SIGINT])

  if threading.current_thread() is threading.main_thread():
    for number in (signal.SIGINT, signal.SIGTERM):
      before[number] = signal.getsignal(number) or signal.SIG_DFL
      signal.signal(number, note)
  try:
    yield received
  finally:
    for restored, handler in before.items():
      signal.signal(restored, handler)
    first, received[:] = received[:1], []
  if first:
    signal.raise_signal(*first)
