"""A model with its action space, heads, compute dtype and mesh."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from arl_jax import sharding
from arl_jax.models import recurrence, segments, value_head
from arl_jax.models.interface import Attend, Cache, Model, Params, Runs
from arl_jax.sampling.actions import ActionSpace
from arl_jax.sampling.distribution import Distribution
from arl_jax.trajectory import Prefixes


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
  """The static description of an agent, without its weights.

  The weights are `{"model": ...}`, with `"critic"` too if there is a value head.
  `kernel` computes attention for prefixes and in the update. `image_size` is the side
  of the images that the agent is shown. `reads_vectors` says whether its rows hold
  input embeddings beside token ids. `gathers` is for a model so large that its weights
  stay split over `fsdp` while it decodes.
  """

  model: Model
  actions: ActionSpace
  mesh: Mesh
  dtype: Any = jnp.float32
  kernel: segments.Kernel = segments.PORTABLE
  image_size: int = 0
  reads_vectors: bool = False
  gathers: bool = False

  @functools.cached_property
  def distribution(self) -> Distribution:
    """The one softmax that the sampler, the learner and the reference all use."""
    actions, chat = self.actions, self.actions.chat
    size, temperature = chat.vocabulary.size, actions.config.temperature
    return Distribution(size, chat.stop_ids, temperature, actions.alphabet)

  @functools.cached_property
  def width(self) -> int:
    """The size of the model's hidden states."""
    shapes = jax.eval_shape(self.model.init, jax.eval_shape(jax.random.key, 0))
    return jax.eval_shape(self.model.output_matrix, shapes).shape[1]

  def precision(self) -> contextlib.AbstractContextManager[Any]:
    """A context to trace in, so that accelerators do not round float32 matmuls."""
    exact = self.dtype == jnp.float32
    return jax.default_matmul_precision("highest" if exact else "default")

  def cast(self, params: Params) -> Params:
    """The weights, or some of them, with the model's in the compute dtype."""
    model = {name: x for name, x in params.items() if name == "model"}
    return params | jax.tree.map(lambda x: x.astype(self.dtype), model)

  def replicated(self, params: Params) -> Params:
    """The weights, gathered once so that no decode step has to gather them."""
    if self.gathers or self.mesh.shape["fsdp"] == 1:
      return params

    def gather(x: jax.Array, axes: sharding.Axes) -> jax.Array:
      return sharding.constrain(self.mesh, x, *sharding.gathered(axes))

    model = params["model"]
    return params | {"model": jax.tree.map(gather, model, self.model.axes(model))}

  def for_decoding(self, params: Params) -> Params:
    """The weights, laid out for the many small forward passes of decoding."""
    return params | {"model": self.model.for_decoding(params["model"])}

  def within(self, first: jax.Array, shared: tuple[Any, Any] = (0, 0)) -> Attend:
    """`segments.within`, with this policy's mesh and kernel."""
    return segments.within(self.mesh, self.kernel, first, shared)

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
    cache: Cache,
    embedded: tuple[jax.Array, jax.Array] | None = None,
    runs: Runs | None = None,
  ) -> tuple[jax.Array, Cache]:
    """`Model.hidden`, with a sharding constraint on each layer's activations."""

    def by_head(arrays: Any) -> Any:
      return sharding.constrain(self.mesh, arrays, "batch", None, "heads")

    def sharded(*inputs: Any) -> tuple[jax.Array, Any]:
      output, entry = attend(*by_head(inputs[:3]), *inputs[3:])
      return by_head(output), sharding.constrain(self.mesh, entry, "batch", "heads")

    def by_batch(x: jax.Array) -> jax.Array:
      rows = sharding.specs(self.mesh, x, "batch")
      spec = jax.P(*rows, *[jax.P.UNCONSTRAINED] * (x.ndim - 1))
      return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    vars(sharded)["recur"] = functools.partial(recurrence.packed, self.mesh, runs)
    if self.mesh.size > 1:
      vars(sharded).update(by_batch=by_batch, mesh=self.mesh)
    tokens, positions = sharding.constrain(self.mesh, (tokens, positions), "batch")
    hidden, new = self.run(params, tokens, positions, sharded, cache, embedded=embedded)
    return sharding.constrain(self.mesh, hidden, "batch"), new

  def run(self, params: Params, *inputs: Any, embedded: Any = None) -> Any:
    """`Model.hidden` with a `Cache`, whether or not the model knows those."""
    more: Any = embedded and {"embedded": (embedded[0].astype(self.dtype), embedded[1])}
    hidden: Any = functools.partial(self.model.hidden, params["model"], **more or {})
    if self.model._states or self.model._routes is not None:
      return hidden(*inputs)
    output, entries = hidden(*inputs[:3], inputs[3].attention)
    return output, Cache(entries)

  def no_routes(self, *shape: int, numpy: Any = jnp) -> Any:
    """`Tokens.routes` for tokens that have not been read."""
    x = self.model._routes
    return None if x is None else numpy.zeros((*shape, *x.shape), x.dtype)

  def prefill_prefixes(self, params: Params, prefixes: Prefixes) -> Cache:
    """The layers' entries. Keys and values are `[layers, P, kv_heads, L, head_dim]`."""
    places = jnp.indices(prefixes.ids.shape)[1]
    inputs = prefixes.ids, places, self.within(0 * places), Cache()
    runs = Runs(0, places, places < prefixes.length[:, None])
    return self.hidden(params, *inputs, runs=runs)[1]
