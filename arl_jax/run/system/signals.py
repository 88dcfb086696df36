"""Lets Ctrl-C and SIGTERM wait for a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
  """Notes the two signals in the list that it yields, and raises the first at the end.

  A second Ctrl-C is not held back. Outside the main thread nothing is.
  """
  received: list[int] = []
  before: dict[int, Any] = {}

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
  if received:
    signal.raise_signal(received[0])
