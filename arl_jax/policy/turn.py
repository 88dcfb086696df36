"""One turn, as a pure function: append an observation, then sample an action."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.models.interface import Params
from arl_jax.policy.actions import Phase, Progress
from arl_jax.policy.context import Context, Record, catch_up, tokens_of
from arl_jax.policy.policy import Policy
from arl_jax.trajectory import Allowed, Source, Support, Tokens

# A wider pass would mostly compute padding when observations differ in length.
WIDEST_READ = 32


class Action(NamedTuple):
  """An action's tokens, padded to the longest.

  Attributes:
    ids: `[..., L]` int32, and -1 past its end.
    log_probs: `[..., L]` float32, 0 where a token was forced, and past its end.
  """

  ids: jax.Array
  log_probs: jax.Array


class Cue(NamedTuple):
  """What a turn starts from, for R rows.

  Attributes:
    observation: `[R, n]` tokens, with their framing.
    active: `[R]` bool, the rows that play. The others are left as they are.
    keys: `[R]`, each episode's sampling key.
    turn: The turn's number, for all rows or for each.
    version: The policy's version.
    legal: For each row, what `ActionSpace.allowed` narrows the commands by, if any.
    asked: Bool, for all rows or for each: whether the environment asks for a thought.
    dictated: `[R, L]` ids that search has chosen; -1 in rows that sample.
    tried: `[R, W]` actions that must not be drawn again.
  """

  observation: Record
  active: jax.Array
  keys: jax.Array
  turn: jax.Array
  version: jax.Array
  legal: Any = None
  asked: Any = False
  dictated: jax.Array | None = None
  tried: Action | None = None


class Reply(NamedTuple):
  """What a turn produced, for R rows.

  Attributes:
    said: `[R, n]` int32, the command's bytes.
    action: All of its tokens.
    chosen: `[R]` int32, how many of them were not forced.
    command_start: `[R]` int32, the place of the command's first token in the action.
    command_length: `[R]` int32, its tokens, without the stop token.
    exhausted: `[R]` bool, whether the command ran out of budget before it stopped.
    cut: `[R]` bool, whether the row was full before the action was complete.
    bootstrap: `[R]` float32, the critic's estimate at such a cut; otherwise 0.
  """

  said: jax.Array
  action: Action
  chosen: jax.Array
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
  pen, head = _Pen(policy, cue, context.record, limit), policy.head(params)
  turn_keys = jax.vmap(jax.random.fold_in)(cue.keys, pen.turn)

  def next_token(
    state: tuple[Context, Progress, jax.Array],
  ) -> tuple[Context, Progress, jax.Array]:
    context, progress, cut = state
    acting = progress.phase != Phase.DONE
    context = catch_up(policy, params, context, acting, _width(unread))
    hidden, options = context.cache.hidden, pen.allowed(progress)
    keys = jax.vmap(jax.random.fold_in)(turn_keys, progress.written)
    spent = cue.tried and _spent(
      cue.tried, pen.action(context.record), progress.written
    )
    ids, log_prob = policy.distribution.sample(keys, head, hidden, options, spent)
    source: Any = Source.SAMPLED
    if cue.dictated is not None:
      given = jax.vmap(lambda x, i: x[i])(cue.dictated, progress.written)
      ids, log_prob = (
        jnp.where(given < 0, ids, given),
        jnp.where(given < 0, log_prob, 0),
      )
      source = jnp.where(given < 0, Source.SAMPLED, Source.SEARCH)[:, None]
    new = dataclasses.replace(
      pen.tokens(ids[:, None], source),
      allowed=jax.tree.map(lambda x: x[:, None], options),
      log_prob=log_prob[:, None],
      value=policy.value(params, hidden)[:, None],
      version=jnp.full((len(ids), 1), cue.version, jnp.int32),
    )
    full = acting & (context.record.length >= limit)
    progress = progress._replace(phase=jnp.where(full, Phase.DONE, progress.phase))
    record, progress = pen.skip_forced(
      *pen.write(context.record, progress, new, acting & ~full)
    )
    return context.replace(record=record), progress, cut | full

  before, (record, progress) = context.record.length, pen.begin()
  context, progress, cut = jax.lax.while_loop(
    lambda state: jnp.any(state[1].phase != Phase.DONE),
    next_token,
    (context.replace(record=record), progress, jnp.zeros_like(cue.active)),
  )
  record = context.record
  reply = Reply(
    said=jax.vmap(policy.actions.said)(progress, record.tokens.ids, pen.start),
    action=pen.action(record),
    chosen=pen.of_action(record, record.tokens.chosen, False).sum(-1),
    command_start=progress.command_start,
    command_length=progress.command_length,
    exhausted=progress.exhausted,
    cut=cut,
    bootstrap=jnp.where(cut, policy.value(params, context.cache.hidden), 0.0),
  )
  # An observation that could not be answered is not part of the episode.
  length = jnp.where(cut & (progress.written == 0), before, record.length)
  return context.replace(record=record.replace(length=length)), reply


def glance(
  policy: Policy,
  params: Params,
  context: Context,
  cue: Cue,
  *,
  unread: int,
  limit: jax.typing.ArrayLike,
) -> tuple[Context, jax.Array]:
  """The critic's `[R]` estimates at the first choice of the turn that `cue` begins.

  The context that it returns has nothing more written, but has read ahead. Only
  `take_turn` with the same observation may follow, and then has nothing to read first.
  """
  record, _ = _Pen(policy, cue, context.record, limit).begin()
  ahead = context.replace(record=record)
  cache = catch_up(policy, params, ahead, cue.active, _width(unread)).cache
  return context.replace(cache=cache), policy.value(params, cache.hidden)


class _Pen:
  """Writes one turn to the rows. `start` is the `[R]` places of the action."""

  def __init__(self, policy: Policy, cue: Cue, record: Record, limit: Any):
    self._policy, self._actions, self._cue = policy, policy.actions, cue
    self._limit, self.turn = limit, jnp.broadcast_to(cue.turn, cue.active.shape)
    heard = self._in_turn(cue.observation.tokens)
    self._heard = record.append(heard, cue.active * cue.observation.length)
    self.start = self._heard.length

  def begin(self) -> tuple[Record, Progress]:
    """The rows with the observation, and with all that is forced after it."""
    cue = self._cue
    asked = jnp.broadcast_to(cue.asked, cue.active.shape)
    return self.skip_forced(
      self._heard, jax.vmap(self._actions.start)(cue.active, asked)
    )

  def tokens(self, ids: jax.Array, source: Any) -> Tokens:
    return self._in_turn(tokens_of(self._policy, ids, source))

  def allowed(self, progress: Progress) -> Allowed:
    return jax.vmap(self._actions.allowed)(progress, self._cue.legal)

  def write(
    self, record: Record, progress: Progress, new: Tokens, where: jax.Array
  ) -> tuple[Record, Progress]:
    advanced = jax.vmap(self._actions.advance)(progress, new.ids[:, 0], self._cue.legal)
    progress = jax.tree.map(lambda a, b: jnp.where(where, a, b), advanced, progress)
    return record.append(new, where.astype(jnp.int32)), progress

  def skip_forced(self, record: Record, progress: Progress) -> tuple[Record, Progress]:
    def write_forced(state: tuple[Record, Progress]) -> tuple[Record, Progress]:
      ids = self.allowed(state[1]).choices.max(-1, keepdims=True)
      return self.write(*state, self.tokens(ids, Source.FORCED), self._forced(*state))

    return jax.lax.while_loop(
      lambda state: self._forced(*state).any(), write_forced, (record, progress)
    )

  def action(self, record: Record) -> Action:
    """As far as it is written."""
    tokens = record.tokens
    return Action(
      self.of_action(record, tokens.ids, -1), self.of_action(record, tokens.log_prob, 0)
    )

  def of_action(self, record: Record, by_token: jax.Array, fill: Any) -> jax.Array:
    places = self.start[:, None] + jnp.arange(self._actions.longest)
    values = jnp.take_along_axis(by_token, places, 1, mode="clip")
    return jnp.where(places < record.length[:, None], values, fill)

  def _forced(self, record: Record, progress: Progress) -> jax.Array:
    options = self.allowed(progress)
    single = (options.support == Support.LISTED) & ((options.choices >= 0).sum(-1) == 1)
    # An action may close past the limit, but not begin there.
    begun = (progress.written > 0) | (record.length < self._limit)
    return single & begun & (progress.phase != Phase.DONE)

  def _in_turn(self, tokens: Tokens) -> Tokens:
    turn = jnp.broadcast_to(self.turn[:, None], tokens.ids.shape).astype(jnp.int32)
    return dataclasses.replace(tokens, turn=turn)


def _width(unread: int) -> int:
  return math.ceil(unread / math.ceil(unread / WIDEST_READ))


@jax.vmap
def _spent(
  tried: Action, so_far: Action, written: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """How the tried actions that began alike go on, and the chance of all their rest.

  Taking that from the next token's draws whole actions without replacement (Shi,
  Bieber and Sutton, arXiv:2002.09067).
  """
  past = jnp.arange(len(so_far.ids)) < written
  ids = tried.ids[:, written]
  alike = jnp.all((tried.ids == so_far.ids) | ~past, -1) & (ids >= 0)
  return ids.clip(0), alike * jnp.exp(jnp.sum(tried.log_probs * ~past, -1))
