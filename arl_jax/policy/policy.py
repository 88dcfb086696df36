"""A model with its action space, heads, compute dtype and mesh."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from arl_jax import sharding
from arl_jax.models import attention, value_head
from arl_jax.models.attention import KeyValues
from arl_jax.models.interface import Attend, Model, Params
from arl_jax.policy.actions import ActionSpace
from arl_jax.policy.distribution import Distribution
from arl_jax.trajectory import Prefixes


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
  """All that is static about an agent.

  Its weights are `{"model": ...}`, with `"critic"` too if it has a value head.
  `kernel` computes attention for prefixes and in the update. `picture` is the side of
  the images that it is shown, and `latents` the vectors that a fresh context gets.
  """

  model: Model
  actions: ActionSpace
  mesh: Mesh
  dtype: Any = jnp.float32
  kernel: attention.Kernel = attention.attention
  picture: int = 0
  latents: int = 0

  @functools.cached_property
  def distribution(self) -> Distribution:
    """What sampler, learner and reference all draw their numbers from."""
    chat = self.actions.chat
    return Distribution(
      chat.vocabulary.size,
      chat.stop_ids,
      self.actions.config.temperature,
      self.actions.alphabet,
    )

  @functools.cached_property
  def width(self) -> int:
    """Of the model's hidden states."""
    shapes = jax.eval_shape(self.model.init, jax.eval_shape(jax.random.key, 0))
    return jax.eval_shape(self.model.output_matrix, shapes).shape[1]

  def precision(self) -> contextlib.AbstractContextManager[Any]:
    """To trace under. Accelerators would otherwise round float32 products."""
    exact = self.dtype == jnp.float32
    return jax.default_matmul_precision("highest" if exact else "default")

  def cast(self, params: Params) -> Params:
    """The weights, or some of them, with the model's in the compute dtype."""
    return {
      name: jax.tree.map(lambda x: x.astype(self.dtype), part)
      if name == "model"
      else part
      for name, part in params.items()
    }

  def for_decoding(self, params: Params) -> Params:
    """The weights for the many small passes of one rollout."""
    return params | {"model": self.model.for_decoding(params["model"])}

  def head(self, params: Params) -> jax.Array:
    """The matrix that `distribution` multiplies hidden states by."""
    return self.distribution.head(self.model.output_matrix(params["model"]))

  def value(self, params: Params, hidden: jax.Array) -> jax.Array:
    """The critic's estimates; zeros without a critic."""
    if "critic" not in params:
      return jnp.zeros(hidden.shape[:-1])
    return value_head.apply(params["critic"], hidden)

  def hidden(
    self,
    params: Params,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    cache: Any,
    embedded: tuple[jax.Array, jax.Array] | None = None,
  ) -> tuple[jax.Array, Any]:
    """`Model.hidden`, with every layer's activations held to their shards."""

    def by_head(arrays: Any) -> Any:
      return sharding.constrain(self.mesh, arrays, "batch", None, "heads")

    def sharded(
      queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any
    ) -> tuple[jax.Array, Any]:
      output, entry = attend(by_head(queries), by_head(keys), by_head(values), cache)
      return by_head(output), sharding.constrain(self.mesh, entry, "batch", "heads")

    tokens, positions = sharding.constrain(self.mesh, (tokens, positions), "batch")
    more = (
      {"embedded": (embedded[0].astype(self.dtype), embedded[1])} if embedded else {}
    )
    hidden, entries = self.model.hidden(
      params["model"], tokens, positions, sharded, cache, **more
    )
    return sharding.constrain(self.mesh, hidden, "batch"), entries

  def read_prefixes(self, params: Params, prefixes: Prefixes) -> KeyValues:
    """Every layer's keys and values: `[layers, P, kv_heads, L, head_dim]`."""
    size = prefixes.ids.shape[1]
    positions = jnp.broadcast_to(jnp.arange(size), prefixes.ids.shape)
    attend = attention.causal(size, self.kernel)
    return self.hidden(params, prefixes.ids, positions, attend, None)[1]
