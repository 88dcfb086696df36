"""Trajectories written by hand."""

import dataclasses

import jax
import numpy as np

from arl_jax import HookContext
from arl_jax.learn import estimators
from arl_jax.run import build
from arl_jax.sampling.decoding import blank_tokens
from arl_jax.trajectory import Episodes, Prefixes, Rows, Source, Trajectory, Turns


def batch(
  sampled,
  turn,
  rewards,
  groups=(0,),
  values=0.0,
  owners=None,
  bootstrap=0.0,
  states=0,
  played=None,
  endings=0,
  support=0,
):
  """`sampled` is by token and `rewards` by turn; the others broadcast."""
  sampled, rewards = np.array(sampled, bool), np.array(rewards, np.float32)

  def spread(x, shape, dtype=np.int32):
    return np.broadcast_to(x, shape).astype(dtype)

  blank = blank_tokens(sampled.shape, 1)
  tokens = dataclasses.replace(
    blank,
    source=np.where(sampled, Source.SAMPLED, Source.OBSERVATION),
    turn=spread(turn, sampled.shape),
    value=spread(values, sampled.shape, np.float32),
    allowed=dataclasses.replace(blank.allowed, support=spread(support, sampled.shape)),
  )
  rows, count, tasks = np.arange(len(sampled)), len(groups), len(set(groups))
  played = spread(played or rewards.shape[1], count)
  valid = np.arange(rewards.shape[1]) < played[:, None]
  number = np.arange(count)
  trajectory = Trajectory(
    Prefixes(np.arange(tasks)[:, None], np.ones(tasks, np.int32)),
    Rows(tokens, rows, np.array(owners or rows), spread(bootstrap, len(rows), "f")),
    Turns({"task": rewards}, valid, ~valid, spread(states, rewards.shape)),
    Episodes(
      np.array(groups), *[number] * 3, played, spread(endings, count), *[number] * 2
    ),
  )
  return jax.device_put(trajectory)


def estimate(algorithm, trajectory, kl_reward=None):
  """The advantages from the estimator that the algorithm names."""
  estimator = build.estimator(algorithm)
  return estimators.estimate(algorithm, trajectory, estimator, kl_reward)


def context(state=None, key=None, aux_models=None):
  """What a hook is given, in the first step."""
  return HookContext(state, {}, 0, key, aux_models or {}, None)
