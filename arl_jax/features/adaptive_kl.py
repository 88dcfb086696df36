"""A KL weight that follows a target (Ziegler et al., arXiv:1909.08593)."""

from typing import Any

import jax.numpy as jnp

from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.trajectory import Trajectory


class AdaptiveKL(StepHook):
  """A proportional controller, whose state is the weight."""

  name = "kl_coef"

  def init(self, blank: Trajectory) -> float:
    return float(self.config.algo.kl_coef)

  def kl_coef(self, context: HookContext, coef: Any) -> Any:
    return context.state

  def after_update(self, context: HookContext) -> None:
    algorithm, kl = self.config.algo, context.metrics["kl"]
    error = jnp.clip(jnp.nan_to_num(kl / algorithm.kl_target - 1), -0.2, 0.2)
    context.metrics["kl_coef"] = context.state
    context.state *= 1 + algorithm.kl_rate * error
