"""From rewards to advantages, on hand-made episodes (pitfalls of kind E)."""

import functools

import agents
import batches
import jax
import numpy as np
import pytest
from batches import batch

from arl_jax import envs
from arl_jax.config.algorithm import Algorithm
from arl_jax.config.methods import ONLINE
from arl_jax.learn import estimators
from arl_jax.trajectory import Ending
from experiments import credit as lake


def advantage(episodes, kl_reward=None, **choices):
  algorithm = Algorithm(**{"normalize": False} | choices)
  estimate = jax.jit(functools.partial(batches.estimate, algorithm))
  return np.asarray(estimate(episodes, kl_reward=kl_reward).advantages)


def test_e1_a_reward_lands_on_its_turns_last_sampled_token():
  episode = batch([[1, 1, 0, 0, 1, 0]], [0, 0, 1, 1, 1, 1], [[0.5, 1]])
  assert estimators.token_rewards(episode).tolist() == [[0, 0.5, 0, 0, 1, 0]]


def test_the_reward_of_a_wholly_forced_turn_goes_to_the_choice_before_it():
  episode = batch([[0, 0, 1, 0, 0, 0]], [0, 1, 1, 1, 2, 2], [[8, 0.5, 1]])
  assert estimators.token_rewards(episode).tolist() == [[0, 0, 1.5, 0, 0, 0]]


def test_e2_gae_moves_over_sampled_tokens_only():
  episode = batch(
    [[1, 1, 0, 0, 1, 0]], [0, 0, 1, 1, 1, 1], [[0, 1]], values=[0, 0, 99, 99, 0, 99]
  )
  algorithm = Algorithm(name="ppo", gamma=0.5, lam=1.0, normalize=False)
  assert batches.estimate(algorithm, episode)[0].tolist() == [[0.25, 0.5, 0, 0, 1, 0]]


def test_e6_groups_come_from_their_ids_not_from_prompts():
  algorithm = Algorithm(normalize=False)
  two_tasks = batch([[1]] * 4, 0, [[1], [1], [0], [0]], groups=[0, 0, 1, 1])
  assert batches.estimate(algorithm, two_tasks)[0].tolist() == [[0]] * 4
  one_task = batch([[1]] * 2, 0, [[1], [0]], groups=[3, 3])
  assert batches.estimate(algorithm, one_task)[0].tolist() == [[0.5], [-0.5]]


class Bits(envs.TextEnv):
  """Pays twice the task's hidden bit, and once a bit that each episode is shown."""

  def __init__(self):
    opening = envs.Template("Bit {bit}.", bit=envs.Integer(0, 1))
    commands = {"left": "left", "right": "right"}
    super().__init__(
      instructions="",
      task="Go.",
      opening=opening,
      replies={},
      commands=commands,
      max_turns=1,
    )

  def start(self, key, params):
    return 2 * jax.random.randint(key, (), 0, 2), {}

  def begin(self, key, world, params):
    bit = jax.random.randint(key, (), 0, 2)
    return world + bit, {"bit": bit}

  def act(self, key, world, command, params):
    return envs.Outcome(world, self.say("invalid"), reward=world)


def test_e6_played_groups_follow_the_task_and_not_the_prompt():
  built = agents.learner(
    model__layers=1, env__name=f"{__name__}:Bits", algo__name="dr_grpo"
  )
  played = agents.played(built)
  hidden, shown = np.divmod(played.returns.reshape(4, 4), 2)
  assert len({*map(tuple, played.prefixes.ids)}) == 1 and hidden.std() > 0
  assert [
    f"Bit {x:.0f}." in y
    for x, y in zip(shown.flat, agents.texts(built, played), strict=True)
  ] == [True] * 16
  assert shown.std(1).any()
  got = batches.estimate(Algorithm(name="dr_grpo"), jax.device_put(played)).advantages
  first = got[np.arange(16), played.rows.tokens.sampled.argmax(1)]
  np.testing.assert_allclose(first, (shown - shown.mean(1, keepdims=True)).ravel())


def test_a_baseline_counts_an_episode_once_however_many_rows_it_has():
  sampled, owners = [[1]] * 4 + [[0]] * 2, [0, 0, 0, 1, 1, 1]
  episodes = batch(sampled, 0, [[1], [0]], groups=[0, 0], owners=owners)
  got = batches.estimate(Algorithm(normalize=False), episodes)[0]
  assert got.tolist() == [[0.5], [0.5], [0.5], [-0.5], [0], [0]]


TWO_TURNS = [[0, 1, 1, 0, 1, 1]], [0, 0, 0, 1, 1, 1], [[1, 8]]


def test_the_discount_counts_turns_or_tokens_as_the_estimator_says():
  episode = batch(*TWO_TURNS)
  by_turn = advantage(episode, estimator="turn_returns", gamma=0.5)
  assert by_turn.tolist() == [[0, 5, 5, 0, 8, 8]]
  by_token = advantage(episode, estimator="reinforce_pp", gamma=0.5)
  assert by_token.tolist() == [[0, 1.5, 3, 0, 4, 8]]


@pytest.mark.parametrize(("bootstrap", "last"), [(0, 8), (6, 11)])
def test_e3_turn_gae_reads_and_trains_the_critic_at_each_turns_first_token(
  bootstrap, last
):
  episode = batch(*TWO_TURNS, values=[99, 2, 99, 99, 4, 99], bootstrap=bootstrap)
  algorithm = Algorithm(estimator="turn_gae", gamma=0.5, lam=0.5, normalize=False)
  got = jax.device_get(batches.estimate(algorithm, episode))
  first = (1 + 0.5 * 4 - 2) + 0.25 * (last - 4)
  assert got.advantages.tolist() == [[0, first, first, 0, last - 4, last - 4]]
  assert np.flatnonzero(got.value_mask).tolist() == [1, 4]
  assert got.value_targets[got.value_mask].tolist() == [first + 2, last]


def test_gigpo_compares_the_turns_that_start_in_one_state():
  episodes = batch(
    [[1, 1], [1, 1], [1, 0]],
    [0, 1],
    [[0, 3], [0, 0], [3, 0]],
    groups=[0, 0, 0],
    states=[[7, 8], [7, 8], [7, 8]],  # The last episode never played its second turn.
    played=[2, 2, 1],
  )
  # Episodes: 1, -2, 1. In state 7 the returns are 1.5, 0, 3; in state 8, 3 and 0.
  got = advantage(episodes, estimator="gigpo", gamma=0.5)
  assert got.tolist() == [[1, 2.5], [-3.5, -3.5], [2.5, 0]]


def test_reinforce_has_one_baseline_for_all_tasks_and_rloo_one_for_each():
  episodes = batch([[1]] * 4, 0, [[3], [3], [0], [6]], groups=[0, 0, 1, 1])
  assert advantage(episodes, name="reinforce").ravel().tolist() == [0, 0, -4, 4]
  assert advantage(episodes, name="rloo").ravel().tolist() == [0, 0, -6, 6]


def test_a_kl_in_the_reward_reaches_only_the_tokens_up_to_its_own():
  episode, kl = batch(*TWO_TURNS), np.array([[np.nan, -1, 0, np.nan, 0, -2]])
  assert advantage(episode, kl, name="reinforce_pp").tolist() == [[0, 6, 7, 0, 6, 6]]
  assert advantage(episode, kl, name="reinforce").tolist() == [[0, 6, 6, 0, 6, 6]]


@pytest.mark.parametrize("name", [x for x in ONLINE if not ONLINE[x]["forks"]])
def test_d3_d4_a_tie_gives_exactly_zero_and_an_outlier_at_most_three(name):
  @jax.jit
  def estimate(episodes):
    return batches.estimate(Algorithm(name=name), episodes).advantages

  def of(rewards):
    return estimate(batch([[1]] * 8, 0, np.c_[rewards], groups=[0] * 8))

  assert not of([0.35] * 8).any()
  assert not of([1] * 8).any()
  outlier = np.ravel(of([0.35] * 7 + [0.95]))
  assert -3 < outlier[0] < 0 < outlier[-1] < 3


def doubled(trajectory):
  return trajectory.on_tokens(2 * trajectory.turns.reward)


def test_a_users_estimator_is_given_as_a_function():
  assert advantage(batch(*TWO_TURNS), estimator=doubled).tolist() == [
    [0, 2, 2, 0, 16, 16]
  ]


@pytest.fixture(scope="module")
def on_the_lake():
  solution = lake.solve()
  play = jax.jit(lambda key: lake.play(solution.policy, key, 4000, 4))
  return solution, play(jax.random.key(0))


def test_the_lakes_exact_values_are_the_environments(on_the_lake):
  solution, played = on_the_lake
  assert np.mean(played.trajectory.returns) == pytest.approx(
    solution.values[0, 0], abs=0.012
  )


@pytest.mark.parametrize(
  ("estimator", "scale"),
  [("reinforce", 1), ("rloo", 1), ("grpo", 0.75), ("turn_returns", 1), ("turn_gae", 1)],
)
def test_estimators_give_the_exact_policy_gradient_on_average(
  on_the_lake, estimator, scale
):
  """GRPO's baseline includes the episode itself, which shrinks it by (n - 1) / n."""
  solution, played = on_the_lake

  @jax.jit
  def gradients(played):
    turn = played.trajectory.rows.tokens.turn
    exact = jax.numpy.array(solution.advantages)[turn, played.cell, played.move]
    found = lake.estimate(played, jax.numpy.array(solution.values), estimator=estimator)
    return [lake.gradient(solution.policy, played, x).ravel() for x in (found, exact)]

  got, want = jax.device_get(gradients(played))
  assert got @ want / (want @ want) == pytest.approx(scale, abs=0.1)
  assert np.corrcoef(got, want)[0, 1] > 0.9


@pytest.mark.parametrize(
  ("name", "want"),
  [("dr_grpo", 0.5), ("rloo", 1.0), ("reinforce", 1.0), ("gigpo", 1.0)],
)
def test_a_fault_of_the_infrastructure_is_in_no_baseline(name, want):
  endings = [Ending.SUCCESS, Ending.FAILURE, Ending.ENVIRONMENT_ERROR]
  t = batch([[0, 1]] * 3, 0, [[1], [0], [9]], (0, 0, 0), endings=endings)
  algorithm = Algorithm(name=name, normalize=False)
  advantage = batches.estimate(algorithm, t).advantages[:, 1]
  np.testing.assert_allclose(advantage, [want, -want, 0], atol=1e-6)


def test_credit_flows_from_an_episodes_later_context_to_its_first():
  sampled, turn = [[0, 1, 0], [0, 0, 1]], [[0, 0, 0], [1, 1, 1]]
  t = batch(sampled, turn, [[0, 1]], owners=[0, 0], bootstrap=[0, 2])
  algorithm = Algorithm(name="ppo", gamma=0.5, lam=1.0, normalize=False)
  advantage = batches.estimate(algorithm, t).advantages
  np.testing.assert_allclose(advantage, [[0, 1, 0], [0, 0, 2]])
