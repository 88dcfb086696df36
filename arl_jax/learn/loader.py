"""Loads the weights that a policy starts from."""

from collections.abc import Callable
from typing import Any

import jax

from arl_jax import sharding
from arl_jax.errors import UsageError
from arl_jax.models import value_head
from arl_jax.models.interface import Model, Params
from arl_jax.sampling.policy import Policy

Load = Callable[[jax.Array, Any], Params]
"""`load(key, shardings)`: weights with the tree and the layout of `shardings`."""


def abstract_weights(model: Model, mesh: jax.sharding.Mesh, critic: bool) -> Params:
  """The shapes and shardings of a policy's float32 weights."""
  shapes = jax.eval_shape(model.init, jax.eval_shape(jax.random.key, 0))
  places = sharding.of_tree(mesh, shapes, model.axes(shapes))
  weights = {"model": sharding.placed(shapes, places)}
  if critic:
    width = jax.eval_shape(model.output_matrix, shapes).shape[1]
    head = jax.eval_shape(lambda: value_head.init(width))
    weights["critic"] = sharding.placed(head, dict.fromkeys(head, sharding.named(mesh)))
  return weights


class ModelLoader:
  """Knows a policy's weights by shape, and can load them.

  Attributes:
    policy: The agent.
    abstract: The shapes and shardings of what `load` returns.
  """

  def __init__(self, policy: Policy, load: Load | None, *, critic: bool = False):
    """Without `load`, the model loads itself. `critic` asks for a value head too."""
    self.policy, self._load = policy, load
    self.abstract = abstract_weights(policy.model, policy.mesh, critic)
    outputs = len(jax.eval_shape(policy.model.output_matrix, self.abstract["model"]))
    if outputs < (tokens := policy.distribution.vocab_size):
      raise UsageError(
        f"The tokenizer has {tokens} tokens, but the model only {outputs}. Give the "
        "model's own tokenizer in --model.tokenizer."
      )

  def load(self, key: jax.Array) -> Params:
    """The starting weights, in float32."""
    places = sharding.of_arrays(self.abstract)
    if self._load:
      return self._load(key, places)
    return {"model": self.policy.model.load(key, places["model"])}
