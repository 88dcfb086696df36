"""Proposed tasks, and the vote as a reward and in evaluation."""

import collections
import dataclasses
import operator
import re

import agents
import batches
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arl_jax.features.self_training import voting
from arl_jax.run.evaluating import outcomes
from arl_jax.trajectory import Ending

SIGNS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


@pytest.mark.slow
def test_solvers_get_the_proposed_tasks_and_proposers_are_paid_for_middling_ones():
  built = agents.learner(
    model__layers=1,
    env__name="countdown",
    env__options={"difficulty": 1, "largest": 5, "attempts": 1},
    self_training__propose=True,
    rollout__groups=24,
    rollout__group_size=8,
  )
  state = agents.uniform_state(built)
  _, metrics, played = jax.device_get(jax.jit(built.advance)(state))
  texts, episodes = agents.texts(built, played), played.episodes
  assert episodes.member.tolist() == [0] * 192 + [1] * 24
  assert episodes.group.tolist() == np.arange(27).repeat(8).tolist()
  assert not built.play.env.is_test_task(episodes.task[:192]).any()
  sound, rewards = episodes.success[192:], played.turns.rewards
  counts = collections.Counter(episodes.task[192:][sound].tolist())
  assert 0 < sound.sum() < 24 and max(counts.values()) > 1
  for i, text in enumerate(texts[192:]):
    a, sign, b = re.search(r"\|>from (\d) (.) (\d)<", text).groups()
    target, paid = (
      SIGNS[sign](int(a), int(b)),
      [rewards[x][192 + i].sum() for x in ("learnable", "repeated", "invalid")],
    )
    if not sound[i]:
      assert paid == pytest.approx([0, 0, -0.1])
      continue
    assert f"Make {target:g} from {max(a, b)} {min(a, b)}." in texts[8 * i]
    p, alike = episodes.success[8 * i :][:8].mean(), counts[episodes.task[192 + i]]
    assert paid == pytest.approx([4 * p * (1 - p), 1 / alike - 1, 0])
  assert rewards["learnable"].max() > 0 and metrics["logprob_gap"] < 1e-5


def answered(answers, rewards):
  """Groups of four episodes of one turn. Answer 7 is the right one."""
  played = batches.batch([[1]] * 16, 0, np.c_[rewards], np.arange(16) // 4)
  ending = jnp.where(jnp.array(answers) == 7, Ending.SUCCESS, Ending.FAILURE)
  episodes = dataclasses.replace(
    played.episodes, answer=jnp.array(answers), ending=ending
  )
  return dataclasses.replace(played, episodes=episodes)


ANSWERS = [7, 5, 5, 3, 0, 0, 0, 7, 2, 7, 7, 2, 0, 0, 0, 0]


def test_the_vote_pays_the_commonest_answer_and_knows_nothing_of_the_true_one():
  played = answered(ANSWERS, [x == 7 for x in ANSWERS])
  played = voting.Voting(None).add_rewards(batches.context(), played)
  assert played.returns.tolist() == [0, 1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
  ("choose", "won"), [("vote", [0, 1, 0, 0]), ("best", [1, 1, 1, 0])]
)
def test_evaluation_counts_one_episode_of_a_task_and_the_cost_of_all(choose, won):
  played = jax.device_get(answered(ANSWERS, [x == 7 for x in ANSWERS]))
  got = outcomes.of_batch(played, range(4), choose)
  assert got.won.ravel().tolist() == won
  assert got.amounts["sampled_tokens"].ravel().tolist() == [4] * 4


@pytest.mark.slow
def test_equal_commands_are_equal_answers():
  built = agents.learner(model__layers=1, env__name="tally", self_training__vote=True)
  played = agents.played(built, agents.uniform_state(built))
  said = [x.rpartition("assistant|>")[2] for x in agents.texts(built, played)]
  assert (
    len({*said})
    == len({*zip(said, played.episodes.answer, strict=True)})
    == len({*played.episodes.answer})
    > 3
  )
  assert played.episodes.success.any() and not played.turns.rewards["success"].any()


@pytest.mark.slow
def test_a_call_to_a_tool_is_no_answer():
  built = agents.learner(model__layers=1, env__name="calculator")
  played = agents.played(built, agents.uniform_state(built))
  answered = played.episodes.ending != Ending.TURN_LIMIT
  assert 0 < answered.sum() < len(answered)
  np.testing.assert_array_equal(played.episodes.answer != 0, answered)
