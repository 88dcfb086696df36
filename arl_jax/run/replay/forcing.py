"""Forces stored actions in place of sampling, with a model that computes nothing."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.models.interface import Model, Params
from arl_jax.rollout.actor import ActorParams, ActorState
from arl_jax.rollout.extending import InputHook
from arl_jax.sampling.generation import GenerateInputs, NextToken
from arl_jax.sampling.policy import Policy
from arl_jax.trajectory import Source, Support


def stand_in(policy: Policy) -> tuple[Policy, Params]:
  """A policy whose contexts are laid out as this one's are, and weights for it."""
  model = _Hollow(policy.model)
  standing = dataclasses.replace(
    policy, model=model, dtype=jnp.float32, kernel=Policy.kernel, gathers=False
  )
  return standing, {"model": model.init(jax.random.key(0))}


def forced(policy: Policy, ids: jax.Array, token: NextToken) -> tuple[Any, ...]:
  """Chooses from `[R, n]` ids, or where none is given or allowed, another token."""
  rows = jnp.arange(len(ids))
  support = token.allowed.support
  choices = token.allowed.choices
  wanted = ids.at[rows, token.place].get(mode="fill", fill_value=-1)
  stops = policy.actions.chat.stop_ids
  listed, going_on = support == Support.LISTED, support == Support.ANY_BUT_STOP
  barred = going_on & jnp.isin(wanted, jnp.array(stops))
  fits = (wanted >= 0) & jnp.where(listed, (choices == wanted[:, None]).any(1), ~barred)
  word = next(i for i in itertools.count() if i not in stops)
  other = jnp.select([listed, going_on], [choices.max(1), word], stops[0])
  return jnp.where(fits, wanted, other), jnp.zeros(len(ids)), Source.SAMPLED


class Forcing(InputHook):
  """Forces the `actions` in `Tasks.given` for its `seat`, and `moves` for others."""

  def __call__(
    self, params: ActorParams, state: ActorState, inputs: GenerateInputs
  ) -> tuple[ActorState, GenerateInputs]:
    given, each = params.start.given, jnp.arange(len(inputs.active))
    ids = given["actions"][each, state.turn]
    if "moves" in given:
      own = given["seat"] == jax.vmap(self.env.scene)(state.env.world).seat
      ids = jnp.where(own[:, None], ids, given["moves"][each, state.env.time])
    return state, inputs._replace(choose=lambda x: forced(self.policy, ids, x))


class _Hollow(Model):
  """Has another model's limits and its frame for images, and computes nothing."""

  reads_vectors = True

  def __init__(self, model: Model):
    self._model = model
    self.max_positions, self.vision = model.max_positions, model.vision

  def init(self, key: jax.Array) -> Params:
    return {"output": jnp.zeros((1, 1))}

  def hidden(self, *arguments: Any, **_: Any) -> tuple[jax.Array, Any]:
    tokens, attend, cache = arguments[1], *arguments[3:5]
    zeros = jnp.zeros((*tokens.shape, 1, 1))
    _, entry = attend(zeros, zeros, zeros, jax.tree.map(lambda x: x[0], cache))
    return zeros[..., 0], jax.tree.map(lambda x: x[None], entry)

  def output_matrix(self, params: Params) -> jax.Array:
    return params["output"]

  def see(self, params: Params, images: jax.Array) -> jax.Array:
    assert self.vision is not None
    return jnp.zeros((len(images), self.vision.tokens, 1))

  def image_frame(self, vocabulary: Any) -> tuple[list[int], int, list[int]]:
    return self._model.image_frame(vocabulary)
