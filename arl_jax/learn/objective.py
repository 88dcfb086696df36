"""The online loss, written so that parts of a batch add up to the whole."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from arl_jax import imports, losses
from arl_jax.errors import UsageError
from arl_jax.learn.algorithm import Algorithm
from arl_jax.learn.credit import Credit
from arl_jax.learn.scoring import Scores
from arl_jax.trajectory import Tokens

_constant = jax.lax.stop_gradient


class Targets(NamedTuple):
  """What the loss compares the policy with. All are `[rows, T]`.

  Attributes:
    tokens: The record, with the sampler's log-probabilities and values.
    credit: From the estimator.
    reference: The reference policy's log-probability.
    before: The learner's own log-probability before this step's updates. Only an
      importance correction needs it, and only if the step has several updates.
    weight: The token's share of the loss, from `token_weights`.
  """

  tokens: Tokens
  credit: Credit
  reference: jax.Array
  before: jax.Array | None = None
  weight: jax.Array | None = None


def token_weights(aggregation: str, mask: jax.Array, max_length: int) -> jax.Array:
  """Weights whose sum with token losses is `losses.aggregate` over the whole mask.

  They hold the one global normaliser, so that no micro-batch or device has its own.
  """
  return jax.grad(losses.aggregate)(
    jnp.zeros(mask.shape), mask, mode=aggregation, max_length=max_length
  )


@dataclasses.dataclass(frozen=True)
class Objective:
  """An algorithm's loss.

  Attributes:
    algorithm: The choices.
    kl_coef: This step's weight of the KL.
    version: The policy's version at the start of this step.
    imitation: Weight of the loss on tokens that search chose. They get no other.
  """

  algorithm: Algorithm
  kl_coef: jax.Array | float
  version: jax.Array | int
  imitation: float = 0.0

  def __call__(
    self, scores: Scores, targets: Targets, mask: jax.Array
  ) -> tuple[jax.Array, dict[str, Any]]:
    """The masked tokens' part of the loss, and statistics summed over those tokens.

    Among the statistics, `trace` holds each token's own; see `tracing`.
    """
    assert targets.weight is not None
    algorithm, tokens, credit = self.algorithm, targets.tokens, targets.credit
    imitated, mask = mask & ~tokens.sampled, mask & tokens.sampled
    fresh = tokens.version == self.version
    stats = {
      "entropy": scores.entropy,
      "fresh": fresh,
      "logprob_gap": jnp.where(fresh, jnp.abs(scores.log_prob - tokens.log_prob), 0.0),
    }
    # With a correction, ratios are clipped around the policy that the step began with,
    # and weights lead from the sampler to that policy (arXiv:2110.00641).
    old, weights = tokens.log_prob, jnp.ones(())
    if level := algorithm.correction_level:
      old = _constant(scores.log_prob) if targets.before is None else targets.before
      stats["importance_weight"] = weights = losses.importance_weights(
        old, tokens.log_prob, mask, level=level, max_weight=algorithm.max_weight
      )
    per_token, stats["clip_fraction"], ratio = self._policy_loss(
      scores.log_prob, old, credit.advantage, mask, tokens.turn
    )
    per_token = weights * per_token - algorithm.entropy_coef * scores.entropy
    if algorithm.kl_coef:
      stats["kl"] = losses.kl(
        scores.log_prob, targets.reference, mask, estimator=algorithm.kl_estimator
      )
      if algorithm.kl_in == "loss":
        per_token += self.kl_coef * stats["kl"]
    if algorithm.has_critic:
      stats["value_loss"] = losses.value(
        scores.value,
        tokens.value,
        credit.value_target,
        mask & credit.valued,
        clip=algorithm.value_clip or None,
      )
      per_token += algorithm.value_coef * stats["value_loss"]
    sums = {
      name: jnp.sum(x, where=mask, dtype=jnp.float32) for name, x in stats.items()
    }
    loss = jnp.sum(per_token * targets.weight, where=mask)
    trained = mask
    if self.imitation:
      loss -= self.imitation * jnp.sum(scores.log_prob * targets.weight, where=imitated)
      per_token = jnp.where(imitated, -self.imitation * scores.log_prob, per_token)
      trained |= imitated

    clipped = stats["clip_fraction"]
    if algorithm.loss == "ppo" and algorithm.dual_clip:
      clipped |= (credit.advantage < 0) & (ratio > algorithm.dual_clip)
    trace = {
      "trained": trained.astype(jnp.float32),
      "advantage": jnp.where(mask, credit.advantage, 0.0),
      "ratio": jnp.where(mask, ratio, 0.0),
      "clipped": (mask & clipped).astype(jnp.float32),
      "weight": jnp.where(trained, targets.weight, 0.0),
      "loss": jnp.where(trained, per_token * targets.weight, 0.0),
    }
    if level:
      trace["importance_weight"] = weights
    return loss, sums | {"trace": _constant(trace)}

  def _policy_loss(
    self,
    log_prob: jax.Array,
    old: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    turn: jax.Array,
  ) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's loss, whether its ratio is clipped, and that ratio."""
    algorithm = self.algorithm
    low, high = algorithm.clip_low, algorithm.clip_high
    clipped = jnp.zeros_like(mask)

    def outside(x: jax.Array) -> jax.Array:
      return jnp.where(advantage > 0, x > high, (advantage < 0) & (x < -low))

    shift = jnp.where(mask, _constant(log_prob) - old, 0.0)
    if algorithm.loss == "gmpo":  # It clips each token's log-ratio before the mean.
      clipped = outside(shift)
      shift = jnp.where(clipped, jnp.clip(shift, -low, high), shift)
      log_prob = jnp.where(clipped, _constant(log_prob), log_prob)
    if algorithm.ratio != "token":
      shift = _pooled(shift, mask, turn * (algorithm.ratio == "turn"))
    # A token's ratio has the value of the shared one, and its own gradient. Averaged
    # over a sequence, that is the sequence's loss (GSPO-token, arXiv:2507.18071).
    inputs = log_prob, _constant(log_prob) - shift, advantage, mask

    if algorithm.loss == "ppo":
      dual = algorithm.dual_clip or None
      loss = losses.ppo(*inputs, clip_low=low, clip_high=high, dual_clip=dual)
      clipped = outside(jnp.expm1(shift))
    elif algorithm.loss == "cispo":
      loss = losses.cispo(*inputs, clip_low=low, clip_high=high)
      clipped = (jnp.expm1(shift) > high) | (jnp.expm1(shift) < -low)
    elif algorithm.loss == "sapo":
      loss = losses.sapo(*inputs, tau_pos=algorithm.tau_pos, tau_neg=algorithm.tau_neg)
    elif algorithm.loss == "gmpo":
      loss = losses.ppo(*inputs, clip_low=1.0, clip_high=jnp.inf)
    elif algorithm.loss == "reinforce":
      loss = -advantage * jnp.where(mask, log_prob, 0.0)
    else:
      names = "log_probs", "old_log_probs", "advantages", "mask"
      loss = imports.function(algorithm.loss, *names)(*inputs)
      if jnp.shape(loss) != mask.shape:
        raise UsageError(
          f"{algorithm.loss} returned the shape {jnp.shape(loss)}. Return one loss for "
          f"each token, {mask.shape}, as arl_jax.losses.ppo does."
        )
    return loss, clipped, jnp.exp(shift)


def _pooled(x: jax.Array, mask: jax.Array, segment: jax.Array) -> jax.Array:
  """For each token, the mean of `x`, which is 0 off the mask, in its row's segment."""

  @jax.vmap
  def total(x: jax.Array, segment: jax.Array) -> jax.Array:
    segment %= len(x)  # A row has fewer turns than tokens, but may begin at any.
    return jax.ops.segment_sum(x, segment, len(x))[segment]

  return total(x, segment) / jnp.maximum(total(mask.astype(x.dtype), segment), 1)
