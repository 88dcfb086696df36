"""Everything that changes in training, and how it is laid out on the mesh."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct, traverse_util

from arl_jax import sharding
from arl_jax.learn.algorithm import Algorithm
from arl_jax.learn.optimizer import Optimizer
from arl_jax.learn.origin import Origin
from arl_jax.models import value_head
from arl_jax.models.interface import Params


class State(struct.PyTreeNode):
  """All that decides the next step. A checkpoint is one of these.

  Attributes:
    step: int32, the steps done, which is also the policy's version.
    seed: `[2]` uint32, the run's key. Each step folds its number into it.
    params: The weights that are trained, in float32.
    frozen: The other weights, in the compute dtype.
    reference: `params` at step 0 in the compute dtype; empty if no loss needs them.
    aides: The weights of a teacher or of reward models, by role.
    opt_state: The optimizer's.
    skipped: int32, the updates left out because their gradient was not finite.
    carried: What else the algorithm hands from step to step, by name.
  """

  step: jax.Array
  seed: jax.Array
  params: Params
  frozen: Params
  reference: Params
  aides: dict[str, Params]
  opt_state: Any
  skipped: jax.Array
  carried: dict[str, Any]

  @property
  def weights(self) -> Params:
    """All the policy's weights."""
    return merge(self.params, self.frozen)


def merge(first: Params, second: Params) -> Params:
  """One tree with the weights of both."""
  flatten = traverse_util.flatten_dict
  return traverse_util.unflatten_dict(flatten(first) | flatten(second))


class StateLayout:
  """Makes the first state, and knows any state's shapes and shardings.

  Attributes:
    shardings: A `State` of shardings.
    abstract: A `State` of shapes with those shardings. It needs no weights.
  """

  def __init__(
    self,
    origin: Origin,
    aides: Mapping[str, Origin],
    algorithm: Algorithm,
    optimizer: Optimizer,
    carried: Callable[[], dict[str, Any]],
  ):
    """`carried` makes the first value of `State.carried`."""
    self._origin, self._aides, self._carried = origin, aides, carried
    self._algorithm, self._optimizer = algorithm, optimizer
    places = traverse_util.flatten_dict(sharding.of_arrays(origin.abstract))
    others = {role: aide.abstract for role, aide in aides.items()}

    def place(path: tuple[Any, ...], _: Any) -> jax.sharding.Sharding:
      # A weight's copies and moments lie where it does; the rest is replicated.
      names = tuple(getattr(part, "key", None) for part in path)
      if "model" not in names:
        return sharding.named(origin.policy.mesh)
      return places[names[names.index("model") :]]

    key = jax.eval_shape(jax.random.key, 0)
    shapes = jax.eval_shape(self._start, origin.abstract, others, key)
    own = jax.tree.map_with_path(place, shapes.replace(aides={}))
    self.shardings: State = own.replace(aides=sharding.of_arrays(others))
    self.abstract: State = sharding.placed(shapes, self.shardings)

  def init(self, key: jax.Array) -> State:
    """Loads the models' starting weights, and builds the state around them."""
    model_key, run_key = jax.random.split(key)
    aides = {role: aide.load(model_key) for role, aide in self._aides.items()}
    start = jax.jit(self._start, out_shardings=self.shardings)
    return start(self._origin.load(model_key), aides, run_key)

  def _start(self, weights: Params, aides: dict[str, Params], key: jax.Array) -> State:
    policy = self._origin.policy
    trains = {"model": policy.model.trainable(weights["model"])}
    trains = traverse_util.flatten_dict(trains)
    flat = traverse_util.flatten_dict({"model": weights["model"]})
    params, frozen = (
      traverse_util.unflatten_dict(
        {
          path: x.astype(jnp.float32)
          for path, x in flat.items()
          if trains[path] == kind
        }
      )
      for kind in (True, False)
    )
    reference = policy.cast(params) if self._algorithm.has_reference else {}
    if self._algorithm.has_critic:
      params["critic"] = weights.get("critic") or value_head.init(policy.width)
    zero = jnp.zeros((), jnp.int32)
    return State(
      step=zero,
      seed=jax.random.key_data(key),
      params=params,
      frozen=policy.cast(frozen),
      reference=reference,
      aides={role: policy.cast(x) for role, x in aides.items()},
      opt_state=self._optimizer.transformation().init(params),
      skipped=zero,
      carried=self._carried(),
    )
