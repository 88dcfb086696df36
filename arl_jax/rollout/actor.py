"""One turn of a batch of compiled episodes, as a pure function of their state.

The state holds only what the next turn needs, so a copy of it can be stepped too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from arl_jax.envs import hashing
from arl_jax.envs.base import EnvState
from arl_jax.models.interface import Params
from arl_jax.rollout.base import Snapshot
from arl_jax.rollout.blank import Shape, blank
from arl_jax.rollout.buffer import Transition
from arl_jax.rollout.layout import Layout
from arl_jax.sampling.decoding import DecodeState, TokenBuffer, open_rows, tokens_of
from arl_jax.sampling.generation import GenerateInputs, Generation, generate
from arl_jax.sampling.keys import CHANCE, SAMPLING, fold
from arl_jax.sampling.policy import Policy
from arl_jax.trajectory import Ending, Prefixes, Source, Trajectory, Turns


class Start(NamedTuple):
  """N episodes before their first turn. `given` is `Tasks.given`, for each episode."""

  prefixes: Prefixes
  env: EnvState
  opening: jax.Array
  env_params: Any
  given: dict[str, jax.Array]


class ActorParams(NamedTuple):
  """What no turn changes: weights for decoding, and the prefixes' keys and values."""

  weights: Params
  prefixes: Any
  version: jax.Array
  start: Start


class ActorState(NamedTuple):
  """N episodes in play.

  Attributes:
    env: `[N]`, the environments.
    observation: `[N, n]`, the phrase ids that the agent reads next.
    decode: The present rows with their KV cache, but without the prefixes.
    turn: `[N]` int32, the turns that the agent has played.
    row: `[N]` int32, the rows that the episode has finished.
    carried: What features keep from turn to turn, by name; `[N, ...]` each.
  """

  env: EnvState
  observation: jax.Array
  decode: DecodeState
  turn: jax.Array
  row: jax.Array
  carried: dict[str, Any]

  @property
  def running(self) -> jax.Array:
    """`[N]` bool, the episodes that have not ended."""
    return self.env.ending == Ending.RUNNING

  @property
  def world_hash(self) -> jax.Array:
    """`[N]` uint32, equal for equal worlds, whatever the turn."""
    return jax.vmap(hashing.of_tree)(_worlds(self.env))


Turned = tuple[ActorState, Transition]


class Actor:
  """Plays plain turns: the policy generates a reply, and the environment answers."""

  def __init__(self, policy: Policy, layout: Layout, hooks: Sequence[Any] = ()):
    """`hooks` are `InputHook`s. `env_state` has the shapes of one `EnvState`."""
    self.policy, self.layout, self.env, self._hooks = policy, layout, layout.env, hooks
    self.env_state, self._info = jax.eval_shape(self._try_env)

  def reset(self, snapshot: Snapshot, start: Start) -> tuple[Any, ActorState]:
    """Prefills the prefixes. Returns the `params` for `step`, and the first state."""
    policy = self.policy
    weights = policy.replicated(policy.cast(snapshot.weights))
    zeros = jnp.zeros(len(start.opening), jnp.int32)
    each, size = len(zeros) // len(start.prefixes.length), self.layout.buffer_size
    decode = open_rows(policy, weights, start.prefixes, each, size)
    weights = policy.for_decoding(weights)
    params = ActorParams(weights, decode.prefixes, snapshot.step, start)
    carried = {type(x).__name__: x.init(len(zeros)) for x in self._hooks}
    decode = decode.replace(prefixes=None)
    return params, ActorState(start.env, start.opening, decode, zeros, zeros, carried)

  def step(self, params: Any, state: ActorState, keys: jax.Array) -> Turned:
    """One turn of each running episode. `keys` has each episode's own."""
    state, inputs = self.prepare(params, state, keys)
    state, generation = self.generate(params, state, inputs)
    return self.step_env(params.start.env_params, state, generation, keys)

  def routes(self, params: Any) -> Any:
    """`Prefixes.routes`, from what `reset` gave."""
    return params.prefixes.routes

  def finish(self, state: ActorState, trajectory: Trajectory) -> Trajectory:
    """The trajectory, with whatever else the last state has to add to it."""
    return trajectory

  def blank(self, groups: int, size: int) -> Trajectory:
    """A batch with room for the transitions of so many groups of this size."""
    layout, info = self.layout, self._info
    shape = Shape(layout.binding.prefix_size, layout.row_size, layout.contexts)
    rewards = [*info["rewards"], *["token_cost"] * bool(self.env.token_cost)]
    turns, costs = self.env.max_turns, info["costs"]
    return blank(self.policy, groups, size, shape, turns, rewards, costs)

  def prepare(
    self, params: ActorParams, state: ActorState, keys: jax.Array
  ) -> tuple[ActorState, GenerateInputs]:
    """What the model reads in this turn, and what it may answer."""
    inputs = GenerateInputs(
      self.observe(state),
      active=state.running,
      keys=fold(keys, SAMPLING),
      turn=state.turn,
      version=params.version,
      legal=self._legal(state.env, params.start.env_params),
      asked=jax.vmap(self.env.scene)(state.env.world).asks,
    )
    for hook in self._hooks:
      state, inputs = hook(params, state, inputs)
    return state, inputs

  def observe(self, state: ActorState) -> TokenBuffer:
    """The observations as tokens, in the chat framing of a first or a later message."""
    binding = self.layout.binding
    size = max(binding.opening_size, binding.observation_size)

    def frame(first: jax.Array, phrases: jax.Array) -> Any:
      spans = binding.opening(phrases), binding.observation(phrases)
      padded = [(jnp.pad(ids, (0, size - len(ids))), length) for ids, length in spans]
      return optax.tree.where(first, *padded)

    ids, length = jax.vmap(frame)(state.turn == 0, state.observation)
    return TokenBuffer(tokens_of(self.policy, ids, Source.OBSERVATION), length)

  def generate(
    self, params: ActorParams, state: ActorState, inputs: GenerateInputs
  ) -> tuple[ActorState, Generation]:
    """Samples the replies."""
    decode, layout = state.decode.replace(prefixes=params.prefixes), self.layout
    decode, generation = generate(
      self.policy, params.weights, decode, inputs, layout.pending, layout.row_size
    )
    turn = state.turn + (inputs.active & ~generation.cut)
    return state._replace(decode=decode.replace(prefixes=None), turn=turn), generation

  def step_env(
    self, env_params: Any, state: ActorState, generation: Generation, keys: jax.Array
  ) -> Turned:
    """Gives the replies' commands to the environments."""
    env, command = self.env, generation.command
    ending = jnp.where(generation.cut, Ending.TOKEN_LIMIT, state.env.ending)
    inputs = fold(fold(keys, CHANCE), state.env.time), state.env.replace(ending=ending)
    step_env = jax.vmap(env.step_env, (0, 0, 0, None))
    observation, after, *_, info = step_env(*inputs, command, env_params)
    played = state.running & ~generation.cut
    rewards = info["rewards"]
    costs = info["costs"]
    if env.token_cost:  # An environment cannot count tokens.
      rewards = rewards | {"token_cost": -env.token_cost * generation.chosen}
    exhausted = played & generation.exhausted
    outcome = Turns(rewards, info["valid"], exhausted, played * state.world_hash, costs)
    # A vote compares answers by their hashes. A tool call is no answer, and gets 0.
    answer = jax.vmap(hashing.of_tree)(jax.vmap(env.script.grammar.plain)(command))
    for name in costs.keys() & env.call_costs:
      answer *= costs[name] == 0
    turn = state.running, played, outcome, answer, generation.bootstrap
    transition = Transition(*turn, row=state.row, tokens=state.decode.buffer)
    return state._replace(env=after, observation=observation), transition

  def _legal(self, states: EnvState, env_params: Any) -> jax.Array | None:
    """The automaton's edges that each episode's legal commands leave open, if any."""
    automaton = self.policy.actions.automaton

    def open_edges(world: Any) -> jax.Array | None:
      if automaton is None or (legal := self.env.legal(world, env_params)) is None:
        return None
      return automaton.open_edges(self.env.script.grammar.legal_flags(legal))

    return jax.vmap(open_edges, axis_size=len(states.time))(states.world)

  def _try_env(self) -> tuple[EnvState, dict[str, Any]]:
    """A first state and one turn's info. Tracing finds an environment's bugs early."""
    env, key, params = self.env, jax.random.key(0), self.env.default_params
    _, state = env.begin_env(key, env.reset_env(key, params)[1], params)
    self._legal(jax.tree.map(lambda x: x[None], state), params)
    return state, env.step_env(key, state, jnp.zeros(1, jnp.int32), params)[-1]


def _worlds(tree: Any) -> Any:
  """The leaves, with each `EnvState` replaced by its world. Wrappers nest states."""
  leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, EnvState))
  return [_worlds(x.world) if isinstance(x, EnvState) else x for x in leaves]
