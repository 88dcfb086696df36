"""Tree search and forks, against enumeration and exact values."""

import dataclasses
import functools
import itertools

import agents
import batches
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arl_jax import Config, envs
from arl_jax.config.algorithm import Algorithm
from arl_jax.features import reward_models
from arl_jax.features.search import tree
from arl_jax.sampling.decoding import TokenBuffer, open_rows, tokens_of
from arl_jax.sampling.generation import Action, GenerateInputs, generate
from arl_jax.trajectory import Prefixes, Source

pytestmark = pytest.mark.xdist_group("planning")


@pytest.fixture(scope="module")
def searched():
  """An untrained model on small lakes, with room to try every move in every cell."""
  built = agents.learner(
    model__layers=1,
    env__name="frozenlake",
    env__options={"size": 3, "max_turns": 4},
    search__simulations=80,
    rollout__groups=8,
    algo__critic=True,
    optim__name="sgd",
    optim__learning_rate=0.01,
  )
  state = agents.random_state(built)
  return built, state, agents.played(built, state)


@pytest.mark.slow
def test_search_wins_every_lake_that_sampling_mostly_loses(searched):
  episodes, turns = searched[2].episodes, searched[2].turns
  assert episodes.searched.tolist() == [True, False, False, False] * 8
  assert episodes.success[episodes.searched].all()
  assert episodes.success[~episodes.searched].mean() < 0.5
  spent = turns.costs["simulations"]
  assert (spent[~episodes.searched] == 0).all() and (spent[:, 1:] == 0).all()
  assert (episodes.turns <= spent[:, 0])[episodes.searched].all()
  assert spent.max() < 80  # It stops at the first win.


class Riddle(envs.TextEnv):
  """`ask` changes nothing, and tells the answer. There is no win, only a reward."""

  def __init__(self):
    commands = {"ask": "ask", "quit": "quit"}
    replies = {"hint": "A hint.", "end": "End."}
    super().__init__(
      instructions="", task="Go.", replies=replies, commands=commands, max_turns=3
    )

  def start(self, key, params):
    return 0, {}

  def act(self, key, world, command, params):
    quits = command.chosen["quit"]
    reply = jnp.where(quits, self.say("end"), self.say("hint"))
    return envs.Outcome(world, reply, failure=quits, reward=0.0)


@pytest.mark.slow
def test_a_turn_that_only_informs_is_searched_on_but_not_its_repetition():
  name = f"{__name__}:Riddle"
  built = agents.learner(model__layers=1, env__name=name, search__simulations=20)
  played = agents.played(built, agents.uniform_state(built))
  # quit; ask; then quit, and ask again.
  assert (played.turns.costs["simulations"][played.episodes.searched, 0] == 4).all()


@pytest.mark.slow
def test_what_search_chose_is_never_taken_for_a_sample(searched):
  built, state, trajectory = searched
  tokens, mine = trajectory.rows.tokens, trajectory.episodes.searched
  assert not tokens.sampled[mine].any() and not tokens.log_prob[mine].any()
  found = tokens.source == Source.SEARCH
  assert found.sum(1).tolist() == (mine * trajectory.episodes.turns).tolist()

  # Their rewards reach no baseline and no critic.
  update = jax.jit(built.update)
  after, metrics = update(state, trajectory)
  bribe = 100.0 * mine[:, None] * np.ones(trajectory.turns.valid.shape)
  bribed, _ = update(state, trajectory.with_rewards(invalid=bribe))
  jax.tree.map(np.testing.assert_array_equal, after.params, bribed.params)
  assert metrics["logprob_gap"] < 1e-5

  # With nothing sampled, the update is a step on their mean log-probability.
  alone = trajectory.with_tokens(tokens.marked(tokens.sampled, Source.FORCED))
  as_sampled = alone.rows.tokens.marked(found, Source.SAMPLED)
  score = agents.plain_scorer(built.policy, alone.with_tokens(as_sampled))
  want = jax.jit(jax.grad(lambda x: score(x)[0].sum() / found.sum()))(state.weights)
  got, metrics = update(state, alone)
  step = jax.tree.map(np.subtract, got.params, state.params)
  rate = metrics["learning_rate"] / max(metrics["grad_norm"], 1)
  agents.assert_trees_close(step, jax.tree.map(lambda x: rate * x, want), 1e-3)


def test_actions_are_drawn_without_replacement_in_proportion():
  """One or two of four moves make 20 actions, whose tokens share beginnings."""
  built = agents.learner(model__layers=1, env__name="sokoban")
  policy, weights, rows = built.policy, agents.random_state(built).weights, 400
  prefix, ones = Prefixes(jnp.ones((1, 1), int), jnp.ones(1, int)), jnp.ones(rows, int)
  heard = TokenBuffer(tokens_of(policy, ones[:, None], Source.OBSERVATION), ones)

  def draw(tried, number):
    keys = jax.random.split(jax.random.key(number), rows)
    cue = GenerateInputs(
      heard,
      ones > 0,
      keys,
      0,
      0,
      choose=functools.partial(tree.untried_token, policy.distribution, tried),
    )
    context = open_rows(policy, weights, prefix, rows, 8)
    action = generate(policy, weights, context, cue, 1, 8)[1].action
    return jax.tree.map(lambda x, y: x.at[:, number].set(y), tried, action), None

  shape = rows, 20, policy.actions.longest
  blank = Action(jnp.full(shape, -1), jnp.zeros(shape))
  ids, log_probs = jax.device_get(jax.lax.scan(draw, blank, jnp.arange(20))[0])
  assert all(len({*map(tuple, row)}) == 20 for row in ids)
  chance = np.exp(log_probs.sum(-1))
  np.testing.assert_allclose(chance.sum(1), 1, atol=1e-5)
  p = chance[0]
  second = sum(
    p[i] * p[j] ** 2 / (1 - p[i]) for i, j in itertools.permutations(range(20), 2)
  )
  assert chance[:, 1].mean() == pytest.approx(second, rel=0.12)


@pytest.mark.slow
def test_forks_measure_the_exact_values_of_random_guessing():
  built = agents.learner(model__layers=1, algo__name="vineppo", algo__forks=64)
  trajectory = agents.played(built, agents.uniform_state(built))
  for turn, values in enumerate(trajectory.turns.value.T):
    playing = trajectory.episodes.turns > turn
    assert values[playing].mean() == pytest.approx(1 - (8 / 9) ** (4 - turn), abs=0.04)
    assert values[playing].std() > 0 and not values[~playing].any()
  last = trajectory.turns.costs["forked_turns"][:, 3]
  assert last.tolist() == (64 * (trajectory.episodes.turns == 4)).tolist()


def test_a_turns_credit_is_its_reward_and_the_change_in_value():
  trajectory = batches.batch(
    [[1, 1, 1], [1, 1, 0]], [0, 1, 2], [[0, 0, 1], [-0.1, 0, 0]], (0, 0)
  )
  value = jnp.array([[0.3, 0.2, 0.9], [0.4, 0.6, 0]])
  turns = dataclasses.replace(trajectory.turns, value=value)
  got = batches.estimate(
    Algorithm(name="vineppo", normalize=False, critic=True),
    dataclasses.replace(trajectory, turns=turns),
  )
  np.testing.assert_allclose(
    got.advantages, [[-0.1, 0.7, 0.1], [0.1, -0.6, 0]], atol=1e-6
  )
  np.testing.assert_allclose(got.value_targets, [[1, 1, 1], [-0.1, 0, 0]], atol=1e-6)


def test_forks_values_are_scaled_with_the_rewards():
  played = batches.batch([[1, 1]], 0, np.array([[0.0, 1.0]]), np.zeros(1, int))
  turns = dataclasses.replace(played.turns, value=np.array([[0.5, 0.75]]))
  halved = reward_models.RewardModels(
    Config(algo=Algorithm(env_coef=0.5)), {}
  ).add_rewards(batches.context(), dataclasses.replace(played, turns=turns))
  assert halved.turns.value.tolist() == [[0.25, 0.375]]
  assert halved.turns.reward.tolist() == [[0, 0.5]]
