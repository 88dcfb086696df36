"""What the compiled rollout writes down about one seat, as the turns go by."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.policy.context import Record
from arl_jax.rollout.stage import Move, Seat
from arl_jax.trajectory import Rows, Tokens, Turns


class Ledger(NamedTuple):
  """One seat's past in N episodes.

  Attributes:
    turns: `[N, K]`.
    contexts: `[N, contexts, ...]`; `None` if there is just one, which the seat holds.
    bootstrap: `[N]`, as in `Rows`.
    answer: `[N]`, as in `Episodes`.
    moves: `[N, K, L]`, as in `Episodes.given`; `None` if no other model plays.
  """

  turns: Turns
  contexts: Record | None
  bootstrap: jax.Array
  answer: jax.Array
  moves: jax.Array | None

  def after(self, move: Move, number: int, seat: Seat, time: jax.Array) -> "Ledger":
    """With any seat's move, made at `time`. `seat` is this one's, just after it."""
    mine, each = move.seat == number, jnp.arange(len(move.seat))
    # What another's move pays goes to this seat's last turn.
    turn = (seat.turn - (~mine | move.played)).clip(0)
    rewards = {
      name: x.at[each, turn].add(move.outcome.rewards[name][:, number])
      for name, x in self.turns.rewards.items()
    }
    at = each, jnp.where(mine, turn, self.turns.valid.shape[1])
    turns = jax.tree.map(
      lambda x, y: x.at[at].set(y, mode="drop"),
      *(dataclasses.replace(x, rewards={}) for x in (self.turns, move.outcome)),
    )
    moves, answers = self.moves, mine & move.outcome.valid & (move.answer != 0)
    if moves is not None:
      at = each, jnp.where(mine | (move.seat < 0), moves.shape[1], time)
      moves = moves.at[at].set(move.action.ids, mode="drop")
    return Ledger(
      dataclasses.replace(turns, rewards=rewards),
      self.contexts
      and jax.tree.map(
        lambda x, y: x.at[each, seat.number].set(y), self.contexts, seat.context.record
      ),
      self.bootstrap + mine * move.bootstrap,
      jnp.where(answers, move.answer, self.answer),
      moves,
    )

  def rows(self, seat: Seat, padding: Tokens) -> Rows:
    """The rows, in the shape of `padding`, without what was written past their end."""
    record: Any = seat.context.record
    if self.contexts is not None:
      record = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), self.contexts)
    count, size = padding.ids.shape
    length = jnp.minimum(record.length, size)
    inside = jnp.arange(size) < length[:, None]

    def trim(written: jax.Array, padding: jax.Array) -> jax.Array:
      mask = jnp.expand_dims(inside, range(2, padding.ndim))
      return jnp.where(mask, written[:, :size], padding)

    last = seat.number[:, None] == jnp.arange(count // len(seat.number))
    return Rows(
      jax.tree.map(trim, record.tokens, padding),
      length,
      jnp.zeros(count, jnp.int32),
      (last * self.bootstrap[:, None]).ravel(),
    )
