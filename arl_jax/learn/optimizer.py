"""The optimizer, its schedule, and the guard against non-finite gradients."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from arl_jax.config.optimizer import OptimizerConfig
from arl_jax.learn import muon
from arl_jax.models.interface import Params


@dataclasses.dataclass(frozen=True)
class Optimizer:
  """Turns a gradient into new weights, as the `optim` flags say."""

  config: OptimizerConfig

  def rate(self, step: jax.Array) -> jax.Array:
    """The learning rate after `step` steps.

    >>> config = OptimizerConfig(learning_rate=1e-3, warmup_steps=10)
    >>> round(float(Optimizer(config).rate(5)), 6)
    0.0005
    """
    config = self.config
    peak, final = config.learning_rate, config.final_fraction
    decay = optax.constant_schedule(peak)
    if config.schedule == "linear":
      decay = optax.linear_schedule(peak, peak * final, config.decay_steps)
    elif config.schedule == "cosine":
      decay = optax.cosine_decay_schedule(peak, config.decay_steps, alpha=final)
    warmup = optax.linear_schedule(0.0, peak, max(config.warmup_steps, 1))
    schedule = optax.join_schedules([warmup, decay], [config.warmup_steps])
    return jnp.asarray(schedule(step))

  def transformation(self) -> optax.GradientTransformation:
    """All of the update but the learning rate."""
    config = self.config
    moments = optax.scale_by_adam(config.b1, config.b2, config.eps)
    if config.name == "muon":
      moments = muon.beside(moments, config.b1)
    return optax.named_chain(
      ("clip", optax.clip_by_global_norm(config.clip_norm or jnp.inf)),
      ("moments", optax.identity() if config.name == "sgd" else moments),
      ("decay", optax.add_decayed_weights(config.weight_decay)),
    )

  def apply(
    self, params: Params, state: Any, grads: Params, step: jax.Array, wanted: Any = True
  ) -> tuple[Params, Any, jax.Array]:
    """New weights and optimizer state, and the gradient's norm.

    Unless `wanted` is true and that norm is finite, both are returned unchanged.
    """
    norm = optax.tree.norm(grads)
    direction, new_state = self.transformation().update(grads, state, params)
    new_params = optax.tree.add_scale(params, -self.rate(step), direction)
    params, state = optax.tree.where(
      wanted & jnp.isfinite(norm), (new_params, new_state), (params, state)
    )
    return params, state, norm
