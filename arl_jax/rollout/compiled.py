"""Plays a batch of episodes of a compiled environment, with no host in the loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax import sharding
from arl_jax.envs import hashing
from arl_jax.envs.base import EnvState, TextEnv
from arl_jax.errors import UsageError
from arl_jax.models.interface import Params
from arl_jax.policy.context import Context, blank_tokens, open_context
from arl_jax.policy.policy import Policy
from arl_jax.policy.turn import Cue, take_turn
from arl_jax.rollout.blank import Shape, blank
from arl_jax.rollout.config import RolloutConfig, Tasks
from arl_jax.rollout.keys import BEGIN, CHANCE, SAMPLING, fold, of_batch
from arl_jax.text.binding import Binding, Span
from arl_jax.trajectory import Ending, Episodes, Prefixes, Rows, Trajectory, Turns


class _Play(NamedTuple):
  """What is carried from turn to turn."""

  turn: jax.Array
  context: Context
  observation: Span
  states: EnvState
  turns: Turns
  bootstrap: jax.Array


class Rollout:
  """A policy bound to a compiled environment.

  Attributes:
    policy: The agent.
    env: The environment.
    config: The batch.
    binding: The environment's text, as the policy's tokens.
    row_size: The most tokens in a row.
    longest: The most tokens in a context.
    members: The environments in it, if it is a mixture.
    difficulty: The environment's, or that of each member.
  """

  def __init__(self, policy: Policy, env: TextEnv, config: RolloutConfig):
    """Sizes the buffers, and refuses episodes that cannot fit."""
    self.policy, self.env, self.config = policy, env, config
    self.members, self.difficulty = env.members, env.default_params.difficulty
    actions = policy.actions
    self.binding = binding = Binding(env.script, actions.chat, actions.config.note)
    first = binding.opening_size + actions.longest
    later = binding.observation_size + actions.longest
    longest = first + (env.max_turns - 1) * later
    config.context_within(policy.model.max_positions)
    _check_context(
      config.context,
      policy.model.max_positions,
      one_turn=binding.prefix_size + first,
      all_turns=binding.prefix_size + longest,
    )
    room = config.context - binding.prefix_size if config.context else longest
    self.row_size = min(room, longest)
    self.longest = binding.prefix_size + self.row_size
    ending = 1 + len(actions.chat.end_of_turn)  # A last sampled token, and the closing.
    self._unread = max(binding.opening_size, ending + binding.observation_size)
    self._buffer_size = min(room + later, longest)
    self._amounts = jax.eval_shape(self._try_env)

  def __call__(
    self,
    params: Params,
    key: jax.Array,
    env_params: Any,
    version: Any = 0,
    choose: Callable[[Tasks], Tasks] = lambda fresh: fresh,
  ) -> Trajectory:
    """Plays `groups * group_size` episodes.

    Args:
      params: The policy's weights.
      key: Decides the tasks, the sampling and the chance events. An episode depends on
        it and on its own place in the batch, and not on the mesh or the batch's size.
      env_params: The environment's params.
      version: Recorded with each sampled token.
      choose: Given a fresh task for each group, says which ones to play.
    """
    task_keys, keys = of_batch(key, self.config)
    level = jnp.asarray(env_params.difficulty, jnp.int32)
    levels = jnp.broadcast_to(level, (len(task_keys), *level.shape))
    tasks = choose(Tasks(jax.random.key_data(task_keys), levels))
    with self.policy.precision():
      params, version = self.policy.cast(params), jnp.asarray(version)
      return self._play(params, tasks, keys, env_params, version)

  def blank(self) -> Trajectory:
    """A batch of the right shapes, in which nothing has been played."""
    return self._charged(
      blank(
        self.config,
        Shape(self.binding.prefix_size, self.row_size),
        turns=self.env.max_turns,
        choices=self.policy.actions.width,
        rewards=self._amounts["rewards"],
        costs=self._amounts["costs"],
      )
    )

  def _play(
    self,
    params: Params,
    tasks: Tasks,
    keys: jax.Array,
    env_params: Any,
    version: jax.Array,
  ) -> Trajectory:
    policy, env, size = self.policy, self.env, self.config.group_size
    count = self.config.groups * size
    group = jnp.arange(count) // size

    def reset(task: Tasks) -> tuple[jax.Array, EnvState]:
      key = jax.random.wrap_key_data(task.seed)
      return env.reset_env(key, env_params.replace(difficulty=task.difficulty))

    statements, states = jax.vmap(reset)(tasks)
    prefixes = Prefixes(*jax.vmap(self.binding.prefix)(statements))
    states = jax.tree.map(lambda x: jnp.repeat(x, size, 0), states)
    openings, states = jax.vmap(env.begin_env, (0, 0, None))(
      fold(keys, BEGIN), sharding.constrain(policy.mesh, states, "batch"), env_params
    )
    step = jax.vmap(env.step_env, (0, 0, 0, None))
    decoding = params | {"model": policy.model.for_decoding(params["model"])}

    def play_turn(play: _Play) -> _Play:
      active = play.states.ending == Ending.RUNNING
      edges = self._open_edges(play.states, env_params)
      cue = Cue(
        play.observation, active, fold(keys, SAMPLING), play.turn, version, edges
      )
      context, reply = take_turn(
        policy, decoding, play.context, cue, unread=self._unread, limit=self.row_size
      )
      ending = jnp.where(reply.cut, Ending.TOKEN_LIMIT, play.states.ending)
      chance = fold(fold(keys, CHANCE), play.turn)
      phrases, states, _, _, info = step(
        chance, play.states.replace(ending=ending), reply.said, env_params
      )
      played = active & ~reply.cut
      outcome = Turns(
        rewards=dict.fromkeys(play.turns.rewards, 0.0) | info["rewards"],
        valid=info["valid"],
        exhausted=played & reply.exhausted,
        state=played * jax.vmap(hashing.of_tree)(play.states.world),
        costs=info["costs"],
      )
      return _Play(
        play.turn + 1,
        context,
        self._padded(jax.vmap(self.binding.observation)(phrases)),
        states,
        jax.tree.map(lambda x, y: x.at[:, play.turn].set(y), play.turns, outcome),
        play.bootstrap + reply.bootstrap,
      )

    play = jax.lax.while_loop(
      lambda play: jnp.any(play.states.ending == Ending.RUNNING),
      play_turn,
      _Play(
        jnp.zeros((), jnp.int32),
        open_context(policy, params, prefixes, size, self._buffer_size),
        self._padded(jax.vmap(self.binding.opening)(openings)),
        states,
        self.blank().turns,
        jnp.zeros(count),
      ),
    )
    member = jax.vmap(env.member)(play.states)
    episodes = Episodes(
      group=group,
      task=play.states.task,
      task_seed=tasks.seed[group],
      seed=jax.random.key_data(keys),
      turns=play.states.time,
      ending=play.states.ending,
      difficulty=tasks.difficulty.reshape(len(tasks.seed), -1)[group, member],
      member=member,
    )
    trajectory = Trajectory(prefixes, self._rows(play), play.turns, episodes)
    return sharding.constrain(policy.mesh, self._charged(trajectory), "batch")

  def _charged(self, trajectory: Trajectory) -> Trajectory:
    """With the cost of tokens, which an environment cannot count."""
    if not self.env.token_cost:
      return trajectory
    tokens = trajectory.sum_by_turn(trajectory.rows.tokens.sampled)
    return trajectory.with_rewards(token_cost=-self.env.token_cost * tokens)

  def _try_env(self) -> dict[str, Any]:
    """One turn's info. Tracing it finds an environment's mistakes early."""
    key, params = jax.random.key(0), self.env.default_params
    _, state = self.env.begin_env(key, self.env.reset_env(key, params)[1], params)
    self._open_edges(jax.tree.map(lambda x: x[None], state), params)
    return self.env.step_env(key, state, jnp.zeros(1, jnp.int32), params)[-1]

  def _open_edges(self, states: EnvState, env_params: Any) -> jax.Array | None:
    automaton = self.policy.actions.automaton

    def open_edges(world: Any) -> jax.Array | None:
      if automaton is None or (legal := self.env.legal(world, env_params)) is None:
        return None
      return automaton.open_edges(self.env.script.grammar.legal_flags(legal))

    return jax.vmap(open_edges, axis_size=len(states.time))(states.world)

  def _padded(self, span: Span) -> Span:
    """Openings and observations in one shape, so that one loop plays every turn."""
    size = max(self.binding.opening_size, self.binding.observation_size)
    return span._replace(ids=jnp.pad(span.ids, ((0, 0), (0, size - span.ids.shape[1]))))

  def _rows(self, play: _Play) -> Rows:
    """The rows, without what was written past their end."""
    record = play.context.record
    length = jnp.minimum(record.length, self.row_size)
    inside = jnp.arange(self.row_size) < length[:, None]

    def trim(written: jax.Array, padding: jax.Array) -> jax.Array:
      mask = jnp.expand_dims(inside, range(2, padding.ndim))
      return jnp.where(mask, written[:, : self.row_size], padding)

    padding = blank_tokens(inside.shape, self.policy.actions.width)
    tokens = jax.tree.map(trim, record.tokens, padding)
    return Rows(tokens, length, jnp.arange(len(length)), play.bootstrap)


def _check_context(context: int, readable: int, one_turn: int, all_turns: int) -> None:
  shorten = "shorten the prompt, the turns or the --agent token budgets"
  if one_turn > readable:
    raise UsageError(
      f"The prompt and the first turn need up to {one_turn} tokens, but the model "
      f"reads at most {readable}. Use another model, or {shorten}."
    )
  if 0 < context < one_turn:
    raise UsageError(
      f"The prompt and the first turn need up to {one_turn} tokens, not {context}. "
      f"Raise --rollout.context ({all_turns} fits every episode), or {shorten}."
    )
  if not context and all_turns > readable:
    raise UsageError(
      f"An episode can take {all_turns} tokens, but the model reads only {readable}. "
      f"Set --rollout.context={readable} to cut longer episodes short, or {shorten}."
    )
