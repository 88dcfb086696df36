"""The offline losses, written so that parts of a batch add up to the whole."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from arl_jax import losses
from arl_jax.config.algorithm import Algorithm
from arl_jax.learn.forward import Scores


class Targets(NamedTuple):
  """What a loss needs beside the scores. A pair is two rows, the chosen one first.

  Attributes:
    labels: `[rows, T]`, from 0 (bad) to 1 (good), on the marked tokens.
    reference: `[rows, T]`, the starting policy's log-probabilities.
    drift: `[rows]`, KTO's estimate of the KL, the same in every row.
  """

  labels: jax.Array
  reference: jax.Array
  drift: jax.Array


def units(algo: Algorithm, mask: jax.Array) -> jax.Array:
  """Which of the things that the loss is a mean over, tokens or examples, are here."""
  if algo.loss in ("sft", "process_reward_model"):
    return mask
  return mask.any(-1) if algo.loss == "kto" else mask.any(-1)[::2]


def sums(
  algo: Algorithm, scores: Scores, targets: Targets, mask: jax.Array
) -> dict[str, jax.Array]:
  """`loss` and other figures, each summed over the `units` of the masked rows."""
  if algo.loss == "sft":
    terms = {"loss": -scores.log_prob, "entropy": scores.entropy}
  elif algo.loss == "process_reward_model":
    terms = {
      "loss": optax.sigmoid_binary_cross_entropy(scores.value, targets.labels),
      "accuracy": _right(scores.value * (targets.labels - 0.5)),
    }
  elif algo.loss == "kto":
    terms = _unpaired(algo, scores, targets, mask)
  else:
    terms = _paired(algo, scores, targets, mask)
  here = units(algo, mask)
  return {name: jnp.sum(x, where=here) for name, x in terms.items()}


def _unpaired(
  algo: Algorithm, scores: Scores, targets: Targets, mask: jax.Array
) -> dict[str, jax.Array]:
  own, reference = (x.sum(-1, where=mask) for x in (scores.log_prob, targets.reference))
  good = targets.labels.max(-1) > 0.5
  loss = losses.kto(
    own,
    reference,
    good,
    targets.drift,
    jnp.zeros_like(own),
    beta=algo.beta,
    desirable_weight=algo.desirable_weight,
    undesirable_weight=algo.undesirable_weight,
  )
  gain = own - reference - jnp.maximum(targets.drift, 0)
  return {"loss": loss, "accuracy": _right(jnp.where(good, gain, -gain))}


def _paired(
  algo: Algorithm, scores: Scores, targets: Targets, mask: jax.Array
) -> dict[str, jax.Array]:
  """`margin` is how far the chosen response leads, in the loss's own measure."""

  def by_side(x: jax.Array) -> jax.Array:
    """`[2, pairs]`, the sums over the chosen and the rejected rows."""
    return x.sum(-1, where=mask).reshape(-1, 2).T

  name, beta = algo.loss, algo.beta
  own, reference = by_side(scores.log_prob), by_side(targets.reference)
  measure = own - reference
  if name == "dpo":
    smoothing = algo.label_smoothing
    loss = losses.dpo(*own, *reference, beta=beta, label_smoothing=smoothing)
  elif name == "ipo":
    loss = losses.ipo(*own, *reference, beta=beta)
  elif name == "reward_model":
    measure = by_side(scores.value)
    loss = losses.bradley_terry(measure[0], measure[1], algo.margin)
  else:
    measure = own / by_side(mask).clip(1)
    if name == "simpo":
      loss = losses.simpo(*measure, beta=beta, gamma=algo.margin)
    else:
      loss = losses.orpo(*measure, beta=beta)
  margin = measure[0] - measure[1]
  return {"loss": loss, "accuracy": _right(margin), "margin": margin}


def _right(margin: jax.Array) -> jax.Array:
  """1 for a positive margin, 0 for a negative one, and a half for a tie."""
  return (1 + jnp.sign(margin)) / 2
