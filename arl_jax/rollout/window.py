"""Keeps a long episode within a context, by going on in a fresh one."""

import collections
import itertools

from arl_jax.rollout.config import RolloutConfig


class Window:
  """What one episode's present context holds, as tokens.

  A fresh context has the first message and the last few turns, each a reply and what
  followed it. They are the very tokens that were written before.

  Attributes:
    length: The tokens in the context.
  """

  def __init__(self, first: int, size: int, config: RolloutConfig):
    """`first` is the length of the first message, and `size` that of a context."""
    self.length, self._first, self._size = first, first, size
    self._left = config.contexts - 1
    self._turns = collections.deque[list[int]](maxlen=config.kept_turns)

  def room(self, reply: list[int], action: int) -> int:
    """The longest observation that a fresh context could hold; 0 if none is left."""
    return (self._size - self._first - len(reply) - action) * bool(self._left)

  def advance(
    self, reply: list[int], observation: list[int], action: int
  ) -> list[int] | None:
    """Adds a turn, after which an action of up to so many tokens must fit.

    Returns:
      What follows the first message in a fresh context; `None` if this one goes on.

    >>> window = Window(2, 8, RolloutConfig())
    >>> window.advance([1], [2, 3], 2), window.advance([4], [5], 2), window.length
    (None, [4, 5], 4)
    """
    self._turns.append(reply + observation)
    self.length += len(self._turns[-1])
    room = self._size - self._first - action
    if self.length + action <= self._size or not self._left:
      return None
    if len(self._turns[-1]) > room:
      return None
    # Half of the room stays free, or every turn would need a fresh context.
    while len(self._turns) > 1 and sum(map(len, self._turns)) > room // 2:
      self._turns.popleft()
    kept = list(itertools.chain.from_iterable(self._turns))
    self.length, self._left = self._first + len(kept), self._left - 1
    return kept
