"""Collects the transitions of a compiled rollout into the tables of a trajectory."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.sampling.decoding import TokenBuffer
from arl_jax.trajectory import Rows, Tokens, Turns


class Transition(NamedTuple):
  """What one turn did in each of N episodes. Every field is `[N]`.

  Attributes:
    active: Bool, whether the agent took the turn.
    played: Bool, whether its action was complete, and so reached the environment.
    outcome: The turn's entries of `Turns`.
    answer: Uint32, a hash of the command; 0 for a tool call.
    bootstrap: Float32, as in `Generation`.
    row: Int32, the number of the episode's present row.
    tokens: That row, after the turn.
  """

  active: jax.Array
  played: jax.Array
  outcome: Turns
  answer: jax.Array
  bootstrap: jax.Array
  row: jax.Array
  tokens: TokenBuffer


class TrajectoryBuffer(NamedTuple):
  """The turns that N episodes have played so far.

  Attributes:
    turns: `[N, K]`.
    rows: `[N, contexts]`, the tokens.
    bootstrap: `[N, contexts]`, as in `Rows`.
    num_turns: `[N]` int32, the turns played.
    answer: `[N]`, as in `Episodes`.
  """

  turns: Turns
  rows: TokenBuffer
  bootstrap: jax.Array
  num_turns: jax.Array
  answer: jax.Array

  @classmethod
  def empty(cls, turns: Turns, padding: Tokens) -> "TrajectoryBuffer":
    """From blank turns, and `[N, contexts, T]` padding."""
    zeros = jnp.zeros(padding.ids.shape[:2], jnp.int32)
    rows, each = TokenBuffer(padding, zeros), zeros[:, 0]
    return cls(turns, rows, jnp.float32(zeros), each, jnp.uint32(each))

  def add(self, new: Transition) -> "TrajectoryBuffer":
    """Records a turn. A reward for an inactive agent goes to its last turn."""
    # Under `vmap`, XLA sees that each device writes only to its own episodes.
    add = jax.vmap(lambda x, at, y: x.at[at].add(y))
    put = jax.vmap(lambda x, at, y: x.at[at].set(y, mode="drop"))
    turn, outcome = (self.num_turns - ~new.active).clip(0), new.outcome
    rewards = {
      x: add(y, turn, outcome.rewards[x]) for x, y in self.turns.rewards.items()
    }
    at = jnp.where(new.active, turn, self.turns.valid.shape[1])
    turns = jax.tree.map(
      lambda x, y: put(x, at, y),
      *(dataclasses.replace(x, rewards={}) for x in (self.turns, outcome)),
    )
    answers = new.active & outcome.valid & (new.answer != 0)
    return TrajectoryBuffer(
      dataclasses.replace(turns, rewards=rewards),
      jax.tree.map(lambda x, y: put(x, new.row, y), self.rows, new.tokens),
      add(self.bootstrap, new.row, new.active * new.bootstrap),
      self.num_turns + new.played,
      jnp.where(answers, new.answer, self.answer),
    )

  def trimmed(self, blank: Rows) -> Rows:
    """The rows in the shape of `blank`, without what was written past their end."""
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), self.rows)
    size = blank.tokens.ids.shape[1]
    length = jnp.minimum(rows.length, size)
    inside = jnp.arange(size) < length[:, None]

    def trim(written: jax.Array, padding: jax.Array) -> jax.Array:
      mask = jnp.expand_dims(inside, range(2, padding.ndim))
      return jnp.where(mask, written[:, :size], padding)

    tokens = jax.tree.map(trim, rows.tokens, blank.tokens)
    return Rows(tokens, length, blank.episode, self.bootstrap.ravel())
