"""Several agents: the games' rules, what each seat sees, and what it is paid."""

import functools
import re

import agents
import jax
import numpy as np
import pytest

from arl_jax import envs
from arl_jax.envs import scripted, tictactoe
from arl_jax.trajectory import Ending

LINES = "012 345 678 036 147 258 048 246".split()  # noqa: SIM905


@functools.cache
def worth(mine, theirs):
  """To the player who is to move, by plain minimax over sets of cells."""
  if any(theirs >= set(line) for line in LINES):
    return -1
  free = set("012345678") - mine - theirs
  return max((-worth(theirs, mine | {cell}) for cell in free), default=0)


def test_the_scripted_player_has_exactly_the_best_moves():
  seen, todo = set(), [(frozenset(), frozenset())]
  while todo:
    mine, theirs = position = todo.pop()
    if position in seen:
      continue
    seen.add(position)
    if any(theirs >= set(line) for line in LINES):
      continue
    after = {x: (theirs, mine | {x}) for x in set("012345678") - mine - theirs}
    todo += after.values()
    index = sum(3 ** int(x) * (1 + (x in theirs)) for x in mine | theirs)
    best = [int(x) for x in sorted(after) if -worth(*after[x]) == worth(*position)]
    assert np.flatnonzero(tictactoe._best_moves()[index]).tolist() == best
  assert len(seen) == 5478


def test_experts_draw_at_tictactoe_and_win_the_relay_unless_it_is_mute():
  key, game = jax.random.key(0), envs.make("tictactoe")
  assert scripted.play(game, game.expert, key, 1)[0].rewards == (0,) * 9
  for mute, share in (False, 1), (True, 1 / 6):
    env = envs.make("relay", mute=mute)
    won = [x.success for x in scripted.play(env, env.expert, key, 600)]
    assert np.mean(won) == pytest.approx(share, abs=0.05)


def moves(text):
  return {str(int(x) - 1) for x in re.findall(r"assistant\|>(\d)", text)}


@pytest.mark.slow
def test_each_seat_is_an_episode_with_its_own_context_reward_and_group():
  built = agents.learner(model__layers=1, env__name="tictactoe", reward__step_cost=0.01)
  _, metrics, played = jax.device_get(
    jax.jit(built.advance)(agents.random_state(built))
  )
  episodes = jax.tree.map(lambda x: x.reshape(4, 2, 4, *x.shape[1:]), played.episodes)
  assert (episodes.member == np.arange(2)[:, None]).all()
  assert episodes.group[..., 0].ravel().tolist() == [*range(8)]
  own = np.reshape([*map(moves, agents.texts(built, played))], (4, 2, 4))
  won = np.vectorize(lambda x: any(x >= set(line) for line in LINES))(own)
  assert won[:, 0].any() and won[:, 1].any()
  np.testing.assert_array_equal(episodes.turns, np.vectorize(len)(own))
  np.testing.assert_array_equal(episodes.ending == Ending.FAILURE, won[:, ::-1])
  want = 1.0 * won - won[:, ::-1] - 0.01 * episodes.turns
  np.testing.assert_allclose(played.returns, want.ravel(), atol=1e-6)
  last = played.turns.rewards["task"][np.arange(32), played.episodes.turns - 1]
  np.testing.assert_array_equal(last, played.turns.rewards["task"].sum(1))
  assert metrics["logprob_gap"] < 1e-5
  assert metrics["first/success"] == 1 - won[:, 1].mean()


@pytest.mark.slow
def test_the_runner_is_told_only_what_the_scout_sends():
  built = agents.learner(model__layers=1, env__name="relay")
  played = agents.played(built)
  texts = (
    np.reshape(agents.texts(built, played), (4, 2, 4)).swapaxes(0, 1).reshape(2, -1)
  )
  won = played.episodes.success.reshape(4, 2, 4).swapaxes(0, 1).reshape(2, -1)
  for scout, runner, *results in zip(*texts, *won, strict=True):
    prize, word = re.search(r"behind door (\d)\..*\|>send (\w+)", scout).groups()
    start = scout.partition("Scout,")[0]
    assert runner[:-8] == f"{start}Runner, you hear {word}.<|end|><|assistant|>open "
    assert results == [runner[-8] == prize] * 2


@pytest.mark.slow
def test_a_perfect_opponent_is_never_beaten_and_is_not_trained_on():
  built = agents.learner(
    model__layers=1, env__name="tictactoe", opponent__name="scripted", opponent__seat=0
  )
  played = agents.played(built)
  assert played.episodes.member.tolist() == [1] * 16
  assert played.returns.max() <= 0 and played.returns.mean() < -0.5
  np.testing.assert_array_equal(played.episodes.success, played.returns == 0)
