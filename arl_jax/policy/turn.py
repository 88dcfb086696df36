"""One turn, as a pure function: append an observation, then sample an action."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.models.interface import Params
from arl_jax.policy.actions import Phase, Progress
from arl_jax.policy.context import Context, Record, blank_tokens, catch_up
from arl_jax.policy.policy import Policy
from arl_jax.text.binding import Span
from arl_jax.trajectory import Allowed, Source, Support, Tokens

# A wider pass would mostly compute padding when observations differ in length.
WIDEST_READ = 32


class Cue(NamedTuple):
  """What a turn starts from, for R rows.

  Attributes:
    observation: `[R, n]` tokens, with their framing.
    active: `[R]` bool, the rows that play. The others are left as they are.
    keys: `[R]`, each episode's sampling key.
    turn: The turn's number.
    version: The policy's version.
    legal: For each row, what `ActionSpace.allowed` narrows the commands by, if any.
  """

  observation: Span
  active: jax.Array
  keys: jax.Array
  turn: jax.Array
  version: jax.Array
  legal: Any = None


class Reply(NamedTuple):
  """What a turn produced, for R rows.

  Attributes:
    said: `[R, n]` int32, the command's bytes.
    command_start: `[R]` int32, the place of its first token in the action.
    command_length: `[R]` int32, its tokens, without the stop token.
    exhausted: `[R]` bool, whether the command ran out of budget before it stopped.
    cut: `[R]` bool, whether the row was full before the action was complete.
    bootstrap: `[R]` float32, the critic's estimate at such a cut; otherwise 0.
  """

  said: jax.Array
  command_start: jax.Array
  command_length: jax.Array
  exhausted: jax.Array
  cut: jax.Array
  bootstrap: jax.Array


def take_turn(
  policy: Policy,
  params: Params,
  context: Context,
  cue: Cue,
  *,
  unread: int,
  limit: jax.typing.ArrayLike,
) -> tuple[Context, Reply]:
  """Plays one turn of every active row.

  The model runs only when a token has to be sampled. Tokens that need no sampling (an
  action's last, forced ones, the next observation) wait, and are read in one piece.

  Args:
    policy: The agent.
    params: Its weights, in the compute dtype.
    context: The rows so far. Past `limit` they need room for one action and one
      observation, so that the critic can see what followed a cut.
    cue: The observation, and who plays.
    unread: The most tokens that usually wait at the start of a turn.
    limit: No token is sampled into this slot or a later one. It may be `[R]`.
  """
  actions = policy.actions
  rows, head = len(cue.active), policy.head(params)
  width = math.ceil(unread / math.ceil(unread / WIDEST_READ))
  turn_keys = jax.vmap(jax.random.fold_in, (0, None))(cue.keys, cue.turn)

  def tokens(ids: jax.Array, source: Source) -> Tokens:
    return dataclasses.replace(
      blank_tokens(ids.shape, actions.width),
      ids=ids,
      source=jnp.full_like(ids, source),
      turn=jnp.full_like(ids, cue.turn),
    )

  def write(
    record: Record, progress: Progress, new: Tokens, where: jax.Array
  ) -> tuple[Record, Progress]:
    advanced = jax.vmap(actions.advance)(progress, new.ids[:, 0], cue.legal)
    progress = jax.tree.map(lambda a, b: jnp.where(where, a, b), advanced, progress)
    return record.append(new, where.astype(jnp.int32)), progress

  def allowed(progress: Progress) -> Allowed:
    return jax.vmap(actions.allowed)(progress, cue.legal)

  def forced(state: tuple[Record, Progress]) -> jax.Array:
    record, progress = state
    options = allowed(progress)
    single = (options.support == Support.LISTED) & ((options.choices >= 0).sum(-1) == 1)
    # An action may close past the limit, but not begin there.
    begun = (progress.written > 0) | (record.length < limit)
    return single & begun & (progress.phase != Phase.DONE)

  def write_forced(state: tuple[Record, Progress]) -> tuple[Record, Progress]:
    ids = allowed(state[1]).choices.max(-1, keepdims=True)
    return write(*state, tokens(ids, Source.FORCED), forced(state))

  def next_token(
    state: tuple[Context, Progress, jax.Array],
  ) -> tuple[Context, Progress, jax.Array]:
    context, progress, cut = state
    acting = progress.phase != Phase.DONE
    context = catch_up(policy, params, context, acting, width)
    hidden, options = context.cache.hidden, allowed(progress)
    keys = jax.vmap(jax.random.fold_in)(turn_keys, progress.written)
    ids, log_prob = policy.distribution.sample(keys, head, hidden, options)
    new = dataclasses.replace(
      tokens(ids[:, None], Source.SAMPLED),
      allowed=jax.tree.map(lambda x: x[:, None], options),
      log_prob=log_prob[:, None],
      value=policy.value(params, hidden)[:, None],
      version=jnp.full((rows, 1), cue.version, jnp.int32),
    )
    full = acting & (context.record.length >= limit)
    progress = progress._replace(phase=jnp.where(full, Phase.DONE, progress.phase))
    record, progress = skip_forced(
      *write(context.record, progress, new, acting & ~full)
    )
    return context.replace(record=record), progress, cut | full

  def skip_forced(record: Record, progress: Progress) -> tuple[Record, Progress]:
    return jax.lax.while_loop(
      lambda state: forced(state).any(), write_forced, (record, progress)
    )

  before = context.record.length
  record = context.record.append(
    tokens(cue.observation.ids, Source.OBSERVATION),
    jnp.where(cue.active, cue.observation.length, 0),
  )
  action_start = record.length
  record, progress = skip_forced(record, jax.vmap(actions.start)(cue.active))
  context, progress, cut = jax.lax.while_loop(
    lambda state: jnp.any(state[1].phase != Phase.DONE),
    next_token,
    (context.replace(record=record), progress, jnp.zeros(rows, bool)),
  )
  record = context.record
  reply = Reply(
    said=jax.vmap(actions.said)(progress, record.tokens.ids, action_start),
    command_start=progress.command_start,
    command_length=progress.command_length,
    exhausted=progress.exhausted,
    cut=cut,
    bootstrap=jnp.where(cut, policy.value(params, context.cache.hidden), 0.0),
  )
  # An observation that could not be answered is not part of the episode.
  length = jnp.where(cut & (progress.written == 0), before, record.length)
  return context.replace(record=record.replace(length=length)), reply
