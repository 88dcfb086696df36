"""The losses that learn from preferences, one number for each example."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from arl_jax._utils import masked
from arl_jax._utils.masked import Scalar, at_most, constants

# About the log of the largest float32 below 1. A certain response has infinite odds.
_MAX_LOG_PROB = -6e-8


def dpo(
  chosen_log_probs: ArrayLike,
  rejected_log_probs: ArrayLike,
  ref_chosen_log_probs: ArrayLike,
  ref_rejected_log_probs: ArrayLike,
  *,
  beta: Scalar = 0.1,
  label_smoothing: Scalar = 0.0,
) -> jax.Array:
  """Direct preference optimisation (DPO, arXiv:2305.18290).

  loss = -(1 - s) * log sigmoid(beta * h) - s * log sigmoid(-beta * h), where
  h = (chosen - ref_chosen) - (rejected - ref_rejected) and s = label_smoothing.

  Args:
    chosen_log_probs: `[B]`, summed over the preferred response's tokens.
    rejected_log_probs: `[B]`, summed over the other response's tokens.
    ref_chosen_log_probs: `[B]`, as `chosen_log_probs` under the reference.
    ref_rejected_log_probs: `[B]`, as `rejected_log_probs` under the reference.
    beta: How strongly the policy is held to the reference.
    label_smoothing: The assumed probability that a label is wrong.

  Returns:
    `[B]`, one loss for each pair.

  Example:
    >>> x = jnp.array([-3.0])
    >>> round(dpo(x, x, x, x).item(), 4)
    0.6931
  """
  logits = beta * _preference_gap(
    chosen_log_probs, rejected_log_probs, ref_chosen_log_probs, ref_rejected_log_probs
  )
  right, wrong = jax.nn.softplus(-logits), jax.nn.softplus(logits)
  return right + label_smoothing * (wrong - right)


def ipo(
  chosen_log_probs: ArrayLike,
  rejected_log_probs: ArrayLike,
  ref_chosen_log_probs: ArrayLike,
  ref_rejected_log_probs: ArrayLike,
  *,
  beta: Scalar = 0.1,
) -> jax.Array:
  """Identity preference optimisation (IPO, arXiv:2310.12036).

  loss = (h - 1 / (2 * beta))^2, where
  h = (chosen - ref_chosen) - (rejected - ref_rejected). Nothing is divided by length
  here: pass sums over tokens to follow the paper, or means to follow TRL's trainer.
  `beta` is the paper's tau. Arrays and result are `[B]`, as in `dpo`.

  Example:
    >>> x = jnp.array([-3.0])
    >>> ipo(x + 2, x, x, x, beta=0.1).tolist()
    [9.0]
  """
  gap = _preference_gap(
    chosen_log_probs, rejected_log_probs, ref_chosen_log_probs, ref_rejected_log_probs
  )
  return jnp.square(gap - 1 / (2 * beta))


def simpo(
  chosen_mean_log_probs: ArrayLike,
  rejected_mean_log_probs: ArrayLike,
  *,
  beta: Scalar = 2.0,
  gamma: Scalar = 1.0,
) -> jax.Array:
  """Preference optimisation with no reference (SimPO, arXiv:2405.14734).

  loss = -log sigmoid(beta * (chosen - rejected) - gamma).

  Args:
    chosen_mean_log_probs: `[B]`, averaged over the preferred response's tokens.
    rejected_mean_log_probs: `[B]`, averaged over the other response's tokens.
    beta: Scales a mean log-probability to a reward.
    gamma: The margin asked for, in units of reward (not divided by beta).

  Returns:
    `[B]`, one loss for each pair.

  Example:
    >>> round(simpo(jnp.array([-1.0]), jnp.array([-1.5])).item(), 4)
    0.6931
  """
  chosen, rejected = masked.vectors(chosen_mean_log_probs, rejected_mean_log_probs)
  return jax.nn.softplus(gamma - beta * (chosen - rejected))


def orpo(
  chosen_mean_log_probs: ArrayLike,
  rejected_mean_log_probs: ArrayLike,
  *,
  beta: Scalar = 0.1,
) -> jax.Array:
  """Likelihood loss plus an odds-ratio penalty (ORPO, arXiv:2403.07691).

  loss = -chosen - beta * log sigmoid(o(chosen) - o(rejected)), where the log-odds are
  o(x) = x - log(1 - exp(x)). In o, x counts as at most -6e-8, to keep the odds finite.
  `beta` is the paper's lambda. Arrays and result are `[B]`, as in `simpo`.

  Example:
    >>> round(orpo(jnp.array([-1.0]), jnp.array([-1.0])).item(), 4)
    1.0693
  """
  chosen, rejected = masked.vectors(chosen_mean_log_probs, rejected_mean_log_probs)
  return beta * jax.nn.softplus(_log_odds(rejected) - _log_odds(chosen)) - chosen


def kto(
  log_probs: ArrayLike,
  ref_log_probs: ArrayLike,
  desirable: ArrayLike,
  kl_log_probs: ArrayLike,
  kl_ref_log_probs: ArrayLike,
  *,
  beta: Scalar = 0.1,
  desirable_weight: Scalar = 1.0,
  undesirable_weight: Scalar = 1.0,
) -> jax.Array:
  """Learning from unpaired good and bad responses (KTO, arXiv:2402.01306).

  loss = desirable_weight * sigmoid(beta * (k - u)) for a desirable response, else
  undesirable_weight * sigmoid(beta * (u - k)). Here u = log_probs - ref_log_probs, and
  k = max(0, mean(kl_log_probs - kl_ref_log_probs)) is one constant for the batch.

  Args:
    log_probs: `[B]`, summed over each response; the only input with a gradient.
    ref_log_probs: `[B]`, the same under the reference.
    desirable: `[B]` bool, true for a good response.
    kl_log_probs: `[B]`, summed over responses that follow the wrong prompt.
    kl_ref_log_probs: `[B]`, the same under the reference.
    beta: How soon a response's gain or loss saturates.

  Returns:
    `[B]`, one loss for each response.

  Example:
    >>> x = jnp.array([-3.0, -3.0])
    >>> kto(x, x, jnp.array([True, False]), x, x, undesirable_weight=2.0).tolist()
    [0.5, 1.0]
  """
  log_probs, ref, mismatched, ref_mismatched = masked.vectors(
    log_probs, *constants(ref_log_probs, kl_log_probs, kl_ref_log_probs)
  )
  desirable = jnp.asarray(desirable, bool)
  chex.assert_equal_shape([log_probs, desirable])
  reference_point = jnp.maximum(jnp.mean(mismatched - ref_mismatched), 0.0)
  logits = beta * (log_probs - ref - reference_point)
  return jnp.where(
    desirable,
    desirable_weight * jax.nn.sigmoid(-logits),
    undesirable_weight * jax.nn.sigmoid(logits),
  )


def bradley_terry(
  chosen_rewards: ArrayLike, rejected_rewards: ArrayLike, margin: ArrayLike = 0.0
) -> jax.Array:
  """A reward model's loss on pairs (Bradley and Terry, 1952).

  loss = -log sigmoid(chosen_rewards - rejected_rewards - margin), with the margin of
  Llama 2 (arXiv:2307.09288).

  Args:
    chosen_rewards: `[B]`, the model's score for the preferred response.
    rejected_rewards: `[B]`, its score for the other response.
    margin: A scalar or `[B]`, the lead that the preferred response should have.

  Returns:
    `[B]`, one loss for each pair.

  Example:
    >>> round(bradley_terry(jnp.array([2.0]), jnp.array([1.0])).item(), 4)
    0.3133
  """
  chosen, rejected = masked.vectors(chosen_rewards, rejected_rewards)
  margin = jnp.asarray(margin, jnp.float32)
  if margin.ndim:
    chex.assert_equal_shape([chosen, margin])
  return jax.nn.softplus(margin - (chosen - rejected))


def _preference_gap(
  chosen: ArrayLike, rejected: ArrayLike, ref_chosen: ArrayLike, ref_rejected: ArrayLike
) -> jax.Array:
  """How much more than the reference the policy prefers the chosen response."""
  chosen, rejected, ref_chosen, ref_rejected = masked.vectors(
    chosen, rejected, *constants(ref_chosen, ref_rejected)
  )
  return (chosen - ref_chosen) - (rejected - ref_rejected)


def _log_odds(log_probs: jax.Array) -> jax.Array:
  """log(p / (1 - p)) from log p."""
  log_probs = at_most(log_probs, _MAX_LOG_PROB)
  return log_probs - jnp.log(-jnp.expm1(log_probs))
