"""Which episodes are trained on, and what is taken from their rewards."""

import functools

import agents
import jax
import numpy as np
import pytest
from batches import batch

from arl_jax.config.agent import AgentConfig
from arl_jax.config.algorithm import Algorithm
from arl_jax.features import budgets, filtering, replay
from arl_jax.learn import groups
from arl_jax.trajectory import Ending, Support


def pairs(*returns):
  """Groups of two episodes with these returns. A positive one is a success."""
  flat = np.ravel(returns)
  numbers = [i // 2 for i in range(len(flat))]
  return batch([[1]] * len(flat), 0, flat[:, None], numbers, endings=flat > 0)


@pytest.mark.parametrize(
  ("choices", "kept"),
  [
    ({"keep": "mixed"}, [0, 1, 4, 5, 6, 7]),
    ({"keep": "varied"}, [4, 5]),
    ({"keep": "varied", "keep_share": 0.3}, [4, 5, 6, 7]),
    ({"keep": "won"}, [1, 2, 3, 4, 6, 7]),
    ({"keep": "best"}, [1, 2, 4, 7]),
  ],
)
def test_filters(choices, kept):
  episodes = pairs([0, 1], [5, 5], [9, 0], [1, 3])
  left = groups.mask_others(episodes, filtering.kept(Algorithm(**choices), episodes))
  assert np.flatnonzero(left.rows.tokens.sampled).tolist() == kept


def test_tied_groups_are_replaced_by_mixed_ones_as_far_as_they_go():
  old, new = (
    pairs([1, 1], [0, 1], [0, 0], [2, 2]),
    pairs([7, 7], [3, 4], [7, 7], [5, 6]),
  )
  full = jax.jit(filtering.refill)(old, new)
  assert full.returns.tolist() == [3, 4, 0, 1, 5, 6, 2, 2]
  assert full.prefixes.ids.ravel().tolist() == [1, 1, 3, 3]
  assert full.episodes.group.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
  assert full.rows.episode.tolist() == list(range(8))


@pytest.mark.slow
def test_dynamic_sampling_plays_new_groups_until_the_batch_is_full():
  built = agents.learner(
    model__name="agents:Bigram",
    env__name="agents:Greedy",
    algo__name="dapo",
    optim__learning_rate=0,
    algo__rounds=4,
    rollout__group_size=2,
    rollout__groups=3,
  )
  advance, state, seen = jax.jit(built.advance), built.init(jax.random.key(0)), []
  # The agent takes the coin one time in four.
  encode = built.policy.actions.chat.vocabulary.encode
  table = np.zeros(state.params["model"]["table"].shape, np.float32)
  table[:, encode("leave")] = np.log(3)
  state = jax.device_put(
    state.replace(params={"model": {"table": table}}), built.layout.shardings
  )
  for _ in range(100):
    state, *results = advance(state)
    metrics, episodes = jax.device_get(results)
    returns = np.sum(episodes.turns.rewards["success"], -1).reshape(3, 2)
    mixed = np.mean(returns[:, 0] != returns[:, 1])
    assert mixed == 1 or metrics["rounds"] == 4
    assert metrics["kept"] == pytest.approx(mixed)
    assert metrics["episodes"] == 6 * metrics["rounds"]
    assert metrics["logprob_gap"] < 1e-5
    assert len(np.unique(episodes.episodes.seed, axis=0)) == 6
    seen.append((metrics["rounds"], metrics["success"], mixed))
  rounds, success, mixed = np.transpose(seen)
  assert rounds.min() < 4 == rounds.max()
  assert (mixed[rounds > 1] == 1).any()
  # The kept groups win exactly half. What is reported is about all that were played.
  assert success.mean() == pytest.approx(0.25, abs=0.06)


@pytest.mark.slow
def test_minibatches_share_what_is_kept_and_an_empty_one_is_no_update():
  built = agents.learner(
    model__name="agents:Bigram",
    env__name="agents:Greedy",
    algo__name="starpo_s",
    algo__minibatches=4,
    rollout__groups=8,
  )
  train = jax.jit(lambda s: jax.lax.scan(lambda s, _: built.step(s), s, length=10))
  state, metrics = train(built.init(jax.random.key(0)))
  assert state.opt_state["moments"].count == 20  # Two groups are kept in each step.
  assert metrics["entropy"][0] == pytest.approx(np.log(2), abs=1e-3)


def test_the_overlong_penalty_rises_over_the_last_part_of_the_budget():
  episodes = batch(
    np.arange(10) < np.c_[[6, 8, 10, 10, 1]],
    0,
    np.zeros((5, 1)),
    groups=[0] * 5,
    support=np.c_[[Support.ANY, Support.ANY, Support.ANY_BUT_STOP, 0, 0]],
    endings=[0, 0, 0, 0, Ending.TOKEN_LIMIT],
  )
  agent = AgentConfig(commands="free", command_tokens=10, thought_tokens=10)
  got = budgets.overlong(Algorithm(overlong_share=0.4), agent, episodes)
  np.testing.assert_allclose(got.ravel(), [0, 0.5, 1, 0, 1], atol=1e-6)


def test_costs_fall_on_the_turns_that_spent_them():
  episodes = batch(
    [[1, 1, 1], [1, 0, 0]],
    [0, 0, 1],
    np.zeros((2, 2)),
    groups=[0, 0],
    played=[2, 1],
    endings=[Ending.UNSAFE_ACTION, Ending.SUCCESS],
  )
  assert budgets.cost("tokens", episodes).tolist() == [[2, 1], [1, 0]]
  assert budgets.cost("turns", episodes).tolist() == [[1, 1], [1, 0]]
  assert budgets.cost("unsafe", episodes).tolist() == [[0, 1], [0, 0]]


def test_the_multiplier_never_falls_below_zero():
  algorithm = Algorithm(cost="turns", cost_budget=3, cost_rate=1)
  assert budgets.next_multiplier(algorithm, 0.5, 0.0) == 0


@pytest.mark.slow
def test_a_budget_holds_a_cost_that_the_reward_would_run_up():
  built = agents.learner(
    model__name="agents:Bigram",
    env__name="agents:Greedy",
    algo__name="rloo",
    algo__cost="coins",
    algo__cost_budget=0.3,
    algo__cost_rate=0.05,
    algo__entropy_coef=0.3,
    optim__learning_rate=0.05,
    optim__schedule="constant",
  )
  train = jax.jit(lambda s: jax.lax.scan(lambda s, _: built.step(s), s, length=400)[1])
  metrics = jax.device_get(train(built.init(jax.random.key(0))))
  assert metrics["cost"][:60].mean() > 0.5
  assert metrics["cost"][200:].mean() == pytest.approx(0.3, abs=0.05)
  # At the balance, 1 - multiplier = entropy_coef * log(0.3 / 0.7).
  assert metrics["multiplier"][200:].mean() == pytest.approx(1.254, abs=0.1)


def test_replay_draws_different_groups_and_none_that_is_too_old():
  ring = replay.empty(np.zeros(2, np.int32), steps=3)
  draw = jax.jit(functools.partial(replay.draw, count=4, size=6))
  for step in range(8):
    drawn = np.asarray(draw(ring, jax.random.key(step), written=2 * step))
    real = drawn[drawn > 0]
    assert len(set(real)) == len(real) == min(4, 2 * step)
    assert all(1 <= step - (x // 10 - 1) <= 3 for x in real)
    ring = jax.jit(replay.store)(ring, 10 * (step + 1) + np.arange(2), step)
