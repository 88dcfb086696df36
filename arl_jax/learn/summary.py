"""What a batch of episodes says about the agent."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from arl_jax.trajectory import Ending, Trajectory

Sums = dict[str, tuple[jax.Array, jax.Array | None]]
"""Each metric's total, and what to divide it by; `None` for a count."""

_UNSOLVED = [x for x in Ending if x not in (Ending.RUNNING, Ending.SUCCESS)]


def sums(trajectory: Trajectory, members: Sequence[str]) -> Sums:
  """What adds up over batches. Each of the `members` gets some metrics of its own."""
  episodes, rows, turns = trajectory.episodes, trajectory.rows, trajectory.turns
  count, played = jnp.asarray(len(episodes.turns)), episodes.turns.sum()
  context = rows.length + trajectory.prefixes.length[trajectory.row_prefix]
  context *= rows.length > 0
  main = {
    "success": episodes.success,
    "return": trajectory.returns,
    "turns": episodes.turns,
    "difficulty": episodes.difficulty,
  }
  by_episode = {
    **main,
    **{f"reward/{name}": x for name, x in turns.rewards.items()},
    **{f"cost/{name}": x for name, x in turns.costs.items()},
    **{f"ending/{x.name.lower()}": episodes.ending == x for x in _UNSOLVED},
  }
  totals: Sums = {name: (x.sum(), count) for name, x in by_episode.items()}
  for i, member in enumerate(members):
    mine = episodes.member == i
    totals[f"{member}/episodes"] = mine.sum(), None
    totals |= {f"{member}/{x}": ((main[x] * mine).sum(), mine.sum()) for x in main}
  if (searched := episodes.searched) is not None:
    for name, mine in {"searched": searched, "sampled": ~searched}.items():
      totals[f"{name}/success"] = (episodes.success * mine).sum(), mine.sum()
  return totals | {
    "episodes": (count, None),
    "invalid": (played - turns.valid.sum(), played.clip(1)),
    "exhausted": (turns.exhausted.sum(), played.clip(1)),
    "sampled_tokens": (rows.tokens.sampled.sum(), None),
    "context_tokens": (context.sum(), None),
  }


def means(totals: Sums) -> dict[str, jax.Array]:
  """Scalar metrics. The mean for a member that was not played is NaN."""
  return {name: x if by is None else x / by for name, (x, by) in totals.items()}
