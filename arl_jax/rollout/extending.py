"""The seams by which a feature changes a compiled turn, and helpers for features."""

import abc
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.config.root import Config
from arl_jax.rollout.actor import Actor, ActorParams, ActorState, Start
from arl_jax.rollout.base import Snapshot
from arl_jax.rollout.layout import Layout
from arl_jax.sampling.decoding import KVCache, TokenBuffer, padding, tokens_of
from arl_jax.sampling.generation import GenerateInputs
from arl_jax.sampling.policy import Policy
from arl_jax.trajectory import Ending, Source, Tokens, Trajectory


class InputHook(abc.ABC):
  """Edits what the model reads before each turn, also before a simulated one.

  Called twice before one turn, it must have the effect of one call.
  """

  def __init__(self, config: Config, policy: Policy, layout: Layout):
    self.config, self.policy, self.layout, self.env = config, policy, layout, layout.env

  def init(self, count: int) -> Any:
    """The first value of its entry in `ActorState.carried`, for so many episodes."""
    return None

  @abc.abstractmethod
  def __call__(
    self, params: ActorParams, state: ActorState, inputs: GenerateInputs
  ) -> tuple[ActorState, GenerateInputs]:
    """The state and the inputs that the turn starts from."""

  def repeated(self, ids: list[int], rows: int, source: Source) -> Tokens:
    """The same ids in each of so many rows."""
    return tokens_of(self.policy, jnp.tile(jnp.array(ids, int), (rows, 1)), source)

  def inserted(self, inputs: GenerateInputs, *parts: Any) -> GenerateInputs:
    """Inserts parts, each tokens and a count, before the observation's last tokens."""
    message, close = inputs.observation, self.layout.binding.close
    rows, size = message.tokens.ids.shape
    size += sum(tokens.ids.shape[1] for tokens, _ in parts)
    body = (message.tokens, message.length - len(close))
    end = self.repeated(close, rows, Source.OBSERVATION)
    buffer = TokenBuffer(padding(self.policy, rows, size), jnp.zeros(rows, jnp.int32))
    for tokens, count in [body, *parts, (end, len(close))]:
      buffer = buffer.append(tokens, jnp.broadcast_to(count, rows))
    return inputs._replace(observation=buffer)


class ActorWrapper(Actor):
  """Changes how the `inner` actor takes a turn. A subclass overrides `step`."""

  def __init__(self, inner: Actor):
    self.inner, self.policy, self.layout = inner, inner.policy, inner.layout
    self.env, self.env_state = inner.env, inner.env_state

  def reset(self, snapshot: Snapshot, start: Start) -> tuple[Any, ActorState]:
    return self.inner.reset(snapshot, start)

  def routes(self, params: Any) -> Any:
    return self.inner.routes(params)

  def finish(self, state: ActorState, trajectory: Trajectory) -> Trajectory:
    return self.inner.finish(state, trajectory)

  def blank(self, groups: int, size: int) -> Trajectory:
    return self.inner.blank(groups, size)


def swapped(state: ActorState) -> ActorState:
  """Swaps the KV caches' axes of layers and of episodes. Twice is the identity."""

  def swap(x: Any) -> Any:
    if not isinstance(x, KVCache):
      return x
    rows, states = jax.tree.map(lambda y: y.swapaxes(0, 1), (x.rows, x.states))
    return x.replace(rows=rows, states=states)

  return jax.tree.map(swap, state, is_leaf=lambda x: isinstance(x, KVCache))


def copies(state: ActorState, chosen: Any) -> ActorState:
  """Copies of some episodes: as many from each group, and in the groups' order."""
  return swapped(jax.tree.map(lambda x: x[chosen], swapped(state)))


def only(state: ActorState, going: jax.Array) -> ActorState:
  """The state with every episode stopped but the `[N]` marked ones."""
  ending = jnp.where(state.running & ~going, Ending.TIMEOUT, state.env.ending)
  return state._replace(env=state.env.replace(ending=ending))
