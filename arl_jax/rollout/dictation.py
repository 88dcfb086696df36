"""A policy without weights, which says the tokens that it is given."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax.models.interface import Attend, Embedded, Model, Params
from arl_jax.policy.actions import ActionSpace, Progress
from arl_jax.policy.distribution import Distribution
from arl_jax.policy.menu import MenuActions
from arl_jax.policy.policy import Policy
from arl_jax.trajectory import Allowed, Support


class Dictation(NamedTuple):
  """What a stand-in takes as `Cue.legal`.

  Attributes:
    legal: What the policy itself would have taken.
    ids: `[R, n]` int32, each row's action, padded with -1.
  """

  legal: Any
  ids: Any


def stand_in(policy: Policy) -> tuple[Policy, Params]:
  """A policy whose contexts are laid out as this one's are, and weights for it.

  Where a given token is not allowed, or none is given, it says another that is.
  """
  kind = _Menu if isinstance(policy.actions, MenuActions) else _Actions
  model = _Hollow(policy.model)
  standing = _Policy(
    model,
    kind(policy.actions),
    policy.mesh,
    picture=policy.picture,
    latents=policy.latents,
  )
  return standing, {"model": model.init(jax.random.key(0))}


class _Actions(ActionSpace):
  """Puts the token to say first among the choices, unless a token is forced."""

  def __init__(self, own: ActionSpace):
    vars(self).update(vars(own))

  def allowed(self, progress: Progress, legal: Dictation) -> Allowed:
    own, stops = super().allowed(progress, legal.legal), self.chat.stop_ids
    wanted = legal.ids.at[progress.written].get(mode="fill", fill_value=-1)
    listed, going_on = (
      own.support == x for x in (Support.LISTED, Support.ANY_BUT_STOP)
    )
    barred = going_on & jnp.isin(wanted, jnp.array(stops))
    fits = (wanted >= 0) & jnp.where(listed, jnp.isin(wanted, own.choices), ~barred)
    word = next(i for i in itertools.count() if i not in stops)
    other = jnp.select([listed, going_on], [own.choices.max(), word], stops[0])
    chosen = listed & ((own.choices >= 0).sum() > 1)
    first = jnp.full_like(own.choices, -1).at[0].set(jnp.where(fits, wanted, other))
    # A list of one would make the token a forced one.
    return Allowed(jnp.where(chosen, jnp.int32(Support.ANY), own.support), first)

  def advance(self, progress: Progress, token: jax.Array, legal: Dictation) -> Progress:
    return super().advance(progress, token, legal.legal)


class _Menu(_Actions, MenuActions):  # type: ignore[misc]
  """The same, with commands that are listed each turn."""


class _FirstChoice(Distribution):
  def sample(
    self,
    keys: jax.Array,
    head: jax.Array,
    hidden: jax.Array,
    allowed: Allowed,
    spent: Any = None,
  ) -> tuple[jax.Array, jax.Array]:
    return allowed.choices[:, 0], jnp.zeros(len(keys))


class _Policy(Policy):
  @functools.cached_property
  def distribution(self) -> Distribution:
    return _FirstChoice(1, ())


class _Hollow(Model):
  """Has another model's limits and its frame for images, and computes nothing."""

  reads_vectors = True

  def __init__(self, model: Model):
    self._model = model
    self.max_positions, self.vision = model.max_positions, model.vision

  def init(self, key: jax.Array) -> Params:
    return {"output": jnp.zeros((1, 1))}

  def hidden(
    self,
    params: Params,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    cache: Any,
    embedded: Embedded | None = None,
  ) -> tuple[jax.Array, Any]:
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
