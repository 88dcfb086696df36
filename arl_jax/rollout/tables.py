"""Writes hosted episodes into a `Trajectory`, in NumPy and at a bucketed size."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from arl_jax.config.env import RewardConfig
from arl_jax.engine.sizes import bucket
from arl_jax.hosted.source import Source
from arl_jax.hosted.taskset import kind_of
from arl_jax.rollout.blank import Shape
from arl_jax.rollout.episode import Record
from arl_jax.rollout.groups import Played
from arl_jax.rollout.tally import component
from arl_jax.trajectory import Ending, Trajectory


def shape_for(played: Sequence[Played], most: Shape) -> Shape:
  """The smallest buckets that hold these groups, up to `most`."""
  episodes = [x for part in played for x in part.episodes]
  longest = max((len(row.ids) for x in episodes for row in x.rows), default=0)
  wanted = (
    bucket(max(len(x.prefix) for x in played)),
    bucket(longest),
    bucket(max(len(x.rows) for x in episodes), 1),
  )
  return Shape(*map(min, wanted, most))


def zeros(blank: Callable[[], Trajectory]) -> Any:
  """What `blank` would give, on the host, with each episode owning a run of rows."""
  tables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(blank))
  tables.rows.tokens.allowed.choices[:] = -1
  rows = np.arange(len(tables.rows.episode))
  tables.rows.episode[:] = rows // Shape.of(tables).contexts
  return tables


def fill(
  tables: Any,
  played: Sequence[Played],
  sources: Sequence[Source],
  weights: RewardConfig,
  members: Sequence[str],
) -> None:
  """Writes groups into `zeros`. Any places after them hold failures with no turns."""
  facts = tables.episodes
  size = len(facts.turns) // len(tables.prefixes.length)
  facts.group[:], facts.difficulty[:] = np.arange(len(facts.turns)) // size, 1
  facts.ending[:] = Ending.FAILURE
  for i, (group, prefix, episodes, routes) in enumerate(played):
    tables.prefixes.ids[i, : len(prefix)] = prefix
    tables.prefixes.length[i] = len(prefix)
    if routes is not None:
      tables.prefixes.routes[i, : len(routes)] = routes
    mine, source = slice(i * size, (i + 1) * size), sources[group.source]
    facts.task[mine], facts.task_seed[mine] = source.hash(group.task), group.task_seed
    name = source.name or kind_of(group.task)
    facts.seed[mine] = group.keys
    facts.member[mine] = members.index(name) if name in members else group.source
    if facts.given:
      facts.given["number"][mine] = group.number
    for place, episode in enumerate(episodes, i * size):
      _fill_episode(tables, place, episode, source, weights)


def _fill_episode(
  tables: Any, i: int, episode: Record, source: Source, weights: RewardConfig
) -> None:
  rows, turns, contexts = tables.rows, tables.turns, Shape.of(tables).contexts
  tables.episodes.turns[i] = len(episode.turns)
  tables.episodes.ending[i] = episode.ending
  for at, tokens in enumerate(episode.rows, i * contexts):
    rows.length[at] = length = len(tokens.ids)
    for table, row in zip(*map(jax.tree.leaves, (rows.tokens, tokens)), strict=True):
      table[at, :length] = row
    if weights.token_cost:
      spent = tokens.turn[tokens.sampled]
      np.add.at(turns.rewards["token_cost"][i], spent, -weights.token_cost)
  rows.bootstrap[i * contexts + max(len(episode.rows) - 1, 0)] = episode.bootstrap
  for number, (state, exhausted, seen) in enumerate(episode.turns):
    turns.state[i, number], turns.exhausted[i, number] = state, exhausted
    turns.valid[i, number] = seen.valid
    if seen.valid and seen.answer:
      tables.episodes.answer[i] = seen.answer
    turns.costs["tool_calls"][i, number] = seen.tool_calls
    rewards = {
      "invalid": 0.0 if seen.valid else -weights.invalid * source.env.invalid_penalty,
      **weights.of_turn(
        seen.success, seen.valid, seen.tool_calls, number, source.env.max_turns
      ),
    }
    parts = getattr(seen.reward, "parts", {"task": seen.reward} if seen.reward else {})
    own = [(component(x), weights.success * y) for x, y in parts.items()]
    for name, amount in [*rewards.items(), *own]:
      turns.rewards[name][i, number] += amount
  for name, amount in episode.scores.items():
    turns.rewards[component(name)][i, max(len(episode.turns) - 1, 0)] += amount


def copy_into(tables: Any, trajectory: Trajectory) -> Trajectory:
  """A batch, in `zeros` of the same or a larger shape."""
  count, nothing = (
    len(trajectory.episodes.turns),
    np.zeros(trajectory.turns.valid.shape),
  )
  new: Any = dict.fromkeys(
    tables.turns.rewards.keys() - trajectory.turns.rewards, nothing
  )
  trajectory = trajectory.with_rewards(**new)

  def by_episode(x: Any) -> Any:
    rows = jax.tree.map(lambda y: y.reshape(count, -1, *y.shape[1:]), x.rows)
    return dataclasses.replace(x, rows=rows)

  for table, part in zip(
    *(jax.tree.leaves(by_episode(x)) for x in (tables, trajectory)), strict=True
  ):
    table[tuple(map(slice, part.shape))] = part
  return tables
