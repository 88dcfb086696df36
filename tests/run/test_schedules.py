"""Episodes at their own pace, and across updates. Gates order them, not the clock."""

import collections
import contextlib
import random

import agents
import commands
import jax
import numpy as np
import pytest

import arl_jax
from arl_jax.data import order
from arl_jax.rollout import groups

pytestmark = pytest.mark.xdist_group("schedules")

STREAM = order.shuffled(commands.task_seed(0), 32, 0, 32)


def config(folder, gates, **more):
  """Group n of the run plays the task `STREAM[n]`. `gates` are by group."""
  gates = {str(STREAM[n]): x for n, x in gates.items()}
  settings = {
    "env.name": "python_envs:Gated",
    "env.options": {"folder": str(folder), "gates": gates, "tasks": 32},
    "model.width": 16,
    "model.layers": 1,
    "rollout.groups": 2,
    "rollout.group_size": 2,
    "rollout.choices": 4,
    "rollout.schedule": "eager",
    "rollout.step_timeout": 600,
  }
  more = {name.replace("__", "."): x for name, x in more.items()}
  return arl_jax.load_config("hosted_guess", settings | more)


def numbers(batch):
  return [STREAM.index(x) for x in batch.episodes.task_seed[::2, 0]]


@pytest.mark.parametrize("seed", range(40))
def test_a_step_takes_ready_groups_and_none_is_dropped_or_too_old(seed):
  rng = random.Random(seed)
  count, ahead = rng.randint(1, 6), rng.randint(1, 4)
  backlog = arl_jax.load_config(
    None, {"rollout.groups": count, "rollout.ahead": ahead, "rollout.schedule": "eager"}
  ).rollout.backlog
  due, finished, trained = dict.fromkeys(range(backlog), ahead), set(), []
  for step in range(60):
    first = step * count + backlog
    due |= dict.fromkeys(range(first, first + count), step + ahead)
    if rng.random() < 0.1:  # A resume.
      due, finished = dict.fromkeys(due, step + ahead), set()
    while (taken := groups.ready(due, finished, step, count)) is None:
      finished.add(rng.choice([*due.keys() - finished]))
    assert len(taken) == count and {*taken} <= finished
    assert all(due.pop(x) >= step for x in taken)
    finished, trained = finished - {*taken}, trained + taken
  assert sorted([*trained, *due]) == [*range(60 * count + backlog)]
  assert trained != sorted(trained)


@pytest.mark.parametrize("workers", [0, 3])
def test_under_eager_others_go_on_while_an_episode_waits(tmp_path, workers):
  """The first group's first step returns only after the second group's last."""
  settings = config(tmp_path, {0: f"{STREAM[1]}.2"}, rollout__workers=workers)
  with contextlib.closing(arl_jax.build(settings)) as built:
    batch = built.rollout(built.init(jax.random.key(0)))
  assert numbers(batch) == [0, 1]
  assert batch.episodes.turns.tolist() == [2] * 4


@pytest.mark.slow(first=True)
def test_a_slow_group_joins_a_later_step_with_tokens_of_both_versions(tmp_path):
  settings = config(tmp_path, {0: "open"}, rollout__ahead=2, optim__learning_rate=0.05)
  with contextlib.closing(arl_jax.build(settings)) as built:
    state, update, taken = built.init(jax.random.key(0)), jax.jit(built.update), []
    weights = {}
    for step in range(6):
      if step == 2:
        (tmp_path / "open").touch()
      weights[step], batch = state.weights, built.rollout(state)
      taken.append(numbers(batch))
      tokens = batch.rows.tokens
      assert {*tokens.version[tokens.sampled]} <= {*range(step - 2, step + 1)}
      if step == 2:
        assert {*tokens.version[0, tokens.sampled[0]]} == {0, 2}
        # Each token's probability is that of its own version, on the whole context.
        score = jax.jit(agents.plain_scorer(built.policy, batch))
        for version in range(3):
          own = tokens.sampled & (tokens.version == version)
          got = np.asarray(score(weights[version])[0])
          np.testing.assert_allclose(got[own], tokens.log_prob[own], atol=1e-5)
      state, _ = update(state, batch)
      if step == 0:  # As a kill and a resume would.
        assert 0 in state.carried["backlog"]
      if step == 3:
        built.close()
  assert 0 in taken[2]
  everything = [x for part in taken for x in part] + state.carried["backlog"].tolist()
  assert collections.Counter(everything) == dict.fromkeys(range(14), 1)


@pytest.mark.slow
def test_under_ordered_running_ahead_repeats_whatever_the_latencies(tmp_path):
  def run(name, scale):
    settings = {
      "env.name": "benchmarks.sleepy:SlowGuess",
      "env.options.scale": scale,
      "model.width": 16,
      "rollout.groups": 4,
      "rollout.ahead": 2,
      "rollout.workers": 50,
      "train.steps": 8,
      "workdir": tmp_path / name,
    }
    return arl_jax.train(arl_jax.load_config("hosted_guess", settings))

  jax.tree.map(np.testing.assert_array_equal, run("a", 0.0), run("b", 0.05))
  assert commands.metrics(tmp_path / "a") == commands.metrics(tmp_path / "b")


@pytest.mark.slow
def test_an_eager_run_resumes_and_replays_but_keeps_its_schedule(tmp_path, capsys):
  from arl_jax.run import cli

  more = {"rollout__ahead": 1, "workdir": tmp_path / "run", "train__episodes_every": 1}
  arl_jax.train(config(tmp_path, {}, train__steps=2, **more))
  state = arl_jax.train(config(tmp_path, {}, train__steps=4, **more))
  assert state.carried["backlog"].tolist()[0] in (6, 7, 8)
  assert cli.run(["", "replay", f"--workdir={tmp_path / 'run'}"]) == 0
  assert "Replayed 8 episodes" in capsys.readouterr().out
  with pytest.raises(arl_jax.UsageError, match=r"rollout\.schedule is 'eager' there"):
    arl_jax.train(config(tmp_path, {}, rollout__schedule="ordered", **more))
