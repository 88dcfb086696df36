"""Keeps a long episode within a context, by going on in a fresh one."""

import itertools

from arl_jax.config.rollout import RolloutConfig
from arl_jax.rollout.base import Windowing


class Window:
  """What one episode's present context holds, as tokens.

  A fresh context has the first message and the last few turns, each a reply and what
  followed it. They are the very tokens that were written before.

  Attributes:
    length: The tokens in the context.
  """

  def __init__(
    self, first: int, size: int, config: RolloutConfig, windowing: Windowing
  ):
    """`first` is the length of the first message, and `size` that of a context."""
    self.length, self._first, self._size = first, first, size
    self._left, self._kept = config.contexts - 1, config.kept_turns
    self._windowing = windowing
    self._turns: list[list[int]] = []
    self._since = 0

  def room(self, reply: list[int], action: int) -> int:
    """The longest observation that a fresh context could hold; 0 if none is left."""
    return (self._size - self._first - len(reply) - action) * bool(self._left)

  def advance(
    self, reply: list[int], observation: list[int], action: int, closes: bool = False
  ) -> list[int] | None:
    """Adds a turn, after which an action of up to so many tokens must fit.

    A context ends if the environment `closes` it, if it has `Windowing.turns` turns,
    or if it is full. Only the last counts towards `rollout.contexts`.

    Returns:
      What follows the first message in a fresh context; `None` if this one goes on.

    >>> window = Window(2, 8, RolloutConfig(), Windowing())
    >>> window.advance([1], [2, 3], 2), window.advance([4], [5], 2), window.length
    (None, [4, 5], 4)
    """
    self._turns.append(reply + observation)
    self._since += 1
    forgets = closes or self._since == self._windowing.turns
    if forgets:
      self._turns, self._since = self._turns[-self._windowing.kept :], 0
    room = self._size - self._first - action
    full = sum(map(len, self._turns)) > room
    if full := full and self._left > 0 and len(self._turns[-1]) <= room:
      self._turns, self._left = self._turns[-self._kept :], self._left - 1
      # Half of the room stays free, or every turn would need a fresh context.
      while len(self._turns) > 1 and sum(map(len, self._turns)) > room // 2:
        del self._turns[0]
    self.length = self._first + sum(map(len, self._turns))
    return [*itertools.chain.from_iterable(self._turns)] if forgets or full else None
