"""On-policy distillation (after arXiv:2306.13649)."""

import jax.numpy as jnp

from arl_jax.config.root import Config
from arl_jax.learn import estimators
from arl_jax.learn.forward import PackedForward
from arl_jax.learn.hooks import HookContext, StepHook
from arl_jax.learn.objective import Batch
from arl_jax.sampling.policy import Policy


class Teacher(StepHook):
  """Replaces each token's advantage by minus its estimate of the reverse KL."""

  def __init__(self, config: Config, teacher: Policy):
    super().__init__(config)
    self._teacher = PackedForward(teacher, config.train.microbatch_tokens)

  def before_update(self, context: HookContext, batch: Batch) -> Batch:
    tokens, weights = batch.tokens, context.aux_models["teacher"]
    teacher = self._teacher.scores(weights, batch.prefixes, tokens)
    kl = tokens.log_prob - teacher.log_prob
    context.metrics["teacher_kl"] = jnp.mean(kl, where=tokens.sampled)
    whiten = self.config.algo.normalize
    return batch._replace(
      advantages=estimators.mask_and_whiten(-kl, tokens.sampled, whiten)
    )
