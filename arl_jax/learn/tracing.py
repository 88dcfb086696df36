"""A record of what a step's update did with each token, for the report.

A trace is a dict of `[R, T]` arrays, each 0 at a token that was not trained on.
docs/how_to/report.md says what each holds.
"""

import jax
import jax.numpy as jnp

from arl_jax.learn import groups
from arl_jax.trajectory import Trajectory

Trace = dict[str, jax.Array]


def of_step(
  each: Trace, order: jax.Array | None, epochs: int, nonempty: jax.Array
) -> Trace:
  """Joins the traces of a step's updates, with the rows in the order of the batch.

  Args:
    each: `[updates, rows, T]` float32 arrays.
    order: `[epochs, groups]`, as they were taken; `None` if they were not shuffled.
    epochs: Passes over the batch.
    nonempty: The updates that the logged loss is a mean over.
  """
  each = jax.tree.map(lambda x: x.reshape(epochs, -1, x.shape[-1]), each)
  if order is not None:
    each = jax.vmap(lambda x, at: groups.take(x, len(at), jnp.argsort(at)))(each, order)
  trace = {name: x[-1] for name, x in each.items()}
  trace |= {name: each[name].sum(0) / nonempty for name in ("weight", "loss")}
  return trace | {name: trace[name] > 0 for name in ("trained", "clipped")}


def with_penalties(
  trace: Trace, played: Trajectory, shaped: Trajectory, kl: jax.Array | None
) -> Trace:
  """The trace of the played rows alone, with the rewards that training added."""
  rewards, sampled = shaped.turns.rewards, shaped.rows.tokens.sampled
  added = {
    x: shaped.on_tokens(y) for x, y in rewards.items() if x not in played.turns.rewards
  }
  added |= {} if kl is None else {"kl": kl}
  penalties = {f"penalty/{x}": jnp.where(sampled, y, 0.0) for x, y in added.items()}
  return {name: x[: len(sampled)] for name, x in trace.items()} | penalties
