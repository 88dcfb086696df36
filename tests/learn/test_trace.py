"""Each token's trace, against the logged figures and a plain recomputation."""

import dataclasses

import agents
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arl_jax.trajectory import Ending, Source

PLAIN = {
  "model__name": "agents:Gpt",
  "optim__name": "sgd",
  "optim__schedule": "constant",
  "optim__clip_norm": 0,
  "algo__entropy_coef": 0,
}


def advance(**overrides):
  built = agents.learner(**PLAIN | overrides)
  state = agents.random_state(built)
  _, metrics, played = jax.device_get(jax.jit(built.advance)(state))
  return built, state, metrics, played


def by_group(returns):
  """GRPO's advantage of each of 4 x 4 episodes, as a column."""
  returns = np.reshape(returns, (4, 4))
  centred = returns - returns.mean(-1, keepdims=True)
  return (centred / returns.std(-1, ddof=1, keepdims=True).clip(1e-6)).reshape(-1, 1)


@pytest.mark.slow
def test_two_epochs_give_the_last_ratio_and_the_mean_loss_of_the_textbook():
  built, state, metrics, played = advance(
    algo__epochs=2,
    algo__dual_clip=1.1,
    optim__learning_rate=0.3,
    train__microbatch_tokens=1,
  )
  tokens, trace = played.rows.tokens, played.trace
  mask, score = tokens.sampled, agents.plain_scorer(built.policy, played)
  advantage = by_group(played.returns) * mask
  weight = mask / mask.sum(-1, keepdims=True) / 16

  def terms(weights):
    ratio = jnp.exp(score(weights)[0] - tokens.log_prob) * mask
    gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    gain = jnp.where(advantage < 0, jnp.maximum(gain, 1.1 * advantage), gain)
    return -jnp.sum(weight * gain), (-weight * gain, ratio)

  epoch = jax.jit(jax.grad(terms, has_aux=True))
  grads, (first, _) = epoch(state.params)
  _, (second, ratio) = epoch(
    jax.tree.map(lambda x, g: x - 0.3 * g, state.params, grads)
  )
  sides = [
    (advantage > 0) & (ratio > 1.2),
    (advantage < 0) & (ratio < 0.8),
    (advantage < 0) & (ratio > 1.1),
  ]
  assert all(x.any() for x in sides)
  np.testing.assert_array_equal(trace["trained"], mask)
  np.testing.assert_array_equal(trace["clipped"], np.any(sides, 0))
  np.testing.assert_allclose(trace["advantage"], advantage, atol=1e-4)
  np.testing.assert_allclose(trace["ratio"], ratio, atol=1e-3)
  np.testing.assert_allclose(trace["weight"], weight, atol=1e-7)
  np.testing.assert_allclose(trace["loss"], (first + second) / 2, atol=1e-5)
  np.testing.assert_allclose(trace["loss"].sum(), metrics["loss"], atol=1e-6)


@pytest.mark.slow
def test_shuffled_sharded_rows_come_back_in_order_and_dropped_groups_are_blank():
  _, _, metrics, played = advance(
    rollout__groups=8,
    rollout__group_size=2,
    algo__epochs=2,
    algo__minibatches=2,
    algo__keep="mixed",
    algo__entropy_coef=0.1,
    algo__kl_coef=0.1,
    algo__correction="token",
    optim__learning_rate=0.1,
    mesh__data=2,
    train__microbatch_tokens=1,
  )
  trace, lead = played.trace, -np.diff(np.reshape(played.returns, (8, 2)))
  assert 1 < np.count_nonzero(lead) < 8
  sign = (np.sign(lead) * [1, -1]).reshape(-1, 1) * played.rows.tokens.sampled
  np.testing.assert_array_equal(trace["trained"], sign != 0)
  np.testing.assert_allclose(trace["advantage"], sign / np.sqrt(2), atol=1e-4)
  np.testing.assert_allclose(trace["importance_weight"], sign != 0, atol=1e-4)
  assert not any(x[sign == 0].any() for x in trace.values())
  np.testing.assert_allclose(trace["weight"].sum(), 1, atol=1e-6)
  np.testing.assert_allclose(trace["loss"].sum(), metrics["loss"], atol=1e-6)


@pytest.mark.slow
def test_a_token_from_search_has_the_loss_of_imitation():
  _, _, metrics, played = advance(search__simulations=4, search__imitation=0.5)
  trace, source = played.trace, played.rows.tokens.source
  imitated = (source == Source.SEARCH) & played.episodes.success[:, None]
  sampled = (source == Source.SAMPLED) & ~played.episodes.searched[:, None]
  assert imitated.any()
  np.testing.assert_array_equal(trace["trained"], imitated | sampled)
  assert (trace["loss"][imitated] > 0).all()
  assert not trace["ratio"][imitated].any()
  np.testing.assert_allclose(trace["loss"].sum(), metrics["loss"], atol=1e-6)


@pytest.mark.slow
def test_a_hosted_batch_is_traced_without_its_faults_and_its_replayed_groups():
  built = agents.learner(
    **PLAIN,
    env__name="hosted_guess",
    rollout__context=256,
    rollout__workers=4,
    algo__cost="turns",
    algo__replay_groups=2,
  )
  state = agents.random_state(built)
  state = state.replace(carried=state.carried | {"multiplier": jnp.float32(0.25)})
  try:
    batch = built.rollout(state)
  finally:
    built.close()
  sound = batch.episodes.turns < batch.episodes.turns.max()
  ending = np.where(sound, batch.episodes.ending, Ending.ENVIRONMENT_ERROR)
  episodes = dataclasses.replace(batch.episodes, ending=ending)
  _, metrics, played = jax.device_get(
    jax.jit(built.advance)(state, dataclasses.replace(batch, episodes=episodes))
  )
  trained = played.rows.tokens.sampled & sound[played.rows.episode, None]
  assert trained.any()
  np.testing.assert_array_equal(played.trace["trained"], trained)
  np.testing.assert_array_equal(played.trace["penalty/cost"], -0.25 * trained)
  assert metrics["cost"] == pytest.approx(episodes.turns[sound].mean())
  np.testing.assert_allclose(played.trace["loss"].sum(), metrics["loss"], atol=1e-6)
