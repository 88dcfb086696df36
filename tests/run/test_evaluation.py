"""Intervals against simulation, pass@k against enumeration, and the commands."""

import itertools
import json
import math
import pathlib
import shutil

import commands
import numpy as np
import pytest
from scipy import stats

import arl_jax
from arl_jax.run import cli, report
from arl_jax.run.evaluating import intervals, outcomes, subjects

TRIALS = 3000


def rates(rng, mean, tasks, likeness):
  """Tasks' chances of success. With a `likeness` near 1, each is near 0 or 1."""
  size = 1 / likeness - 1
  return rng.beta(mean * size, (1 - mean) * size, tasks)


@pytest.mark.parametrize("tasks", [100, 512])
def test_the_interval_of_single_episodes_covers_exactly_93_to_97_percent(tasks):
  won = np.arange(tasks) < np.arange(tasks + 1)[:, None]
  low, high = np.transpose([intervals.of_success(x[None, :, None]) for x in won])
  for truth in np.linspace(0.2, 0.8, 61):
    chance = stats.binom.pmf(np.arange(tasks + 1), tasks, truth)
    assert 0.93 <= chance[(low <= truth) & (truth <= high)].sum() <= 0.97


@pytest.mark.parametrize(
  ("truth", "repeats", "likeness"),
  [(0.2, 8, 0.9), (0.5, 4, 0.5), (0.8, 16, 0.2), (0.35, 2, 0.01)],
)
def test_the_interval_respects_repeated_tasks(truth, repeats, likeness):
  rng, covered = np.random.default_rng(0), 0
  for _ in range(TRIALS):
    won = rng.random((1, 100, repeats)) < rates(rng, truth, 100, likeness)[:, None]
    low, high = intervals.of_success(won)
    covered += low <= truth <= high
  assert 0.93 <= covered / TRIALS <= 0.97


@pytest.mark.parametrize(("truth", "repeats"), [(0.3, 1), (0.5, 4), (0.8, 1)])
def test_the_interval_of_a_paired_difference_covers(truth, repeats):
  rng, covered = np.random.default_rng(0), 0
  for _ in range(TRIALS):
    chances = rates(rng, truth, 100, 0.5)[:, None]
    pair = (rng.random((1, 100, repeats)) < x * chances for x in (1, 0.8))
    low, high = intervals.of_difference(*pair)
    covered += low <= 0.2 * truth <= high
  assert 0.93 <= covered / TRIALS <= 0.97


def test_seeds_that_differ_widen_the_intervals_enough():
  rng, covered = np.random.default_rng(0), np.zeros(2)
  for _ in range(TRIALS):
    chances = rng.uniform(0.3, 0.7, (100, 1)) + rng.normal(0, 0.08, (2, 5, 1, 1))
    won = rng.random(chances.shape) < chances
    found = intervals.of_success(won[0]), intervals.of_difference(*won)
    covered += [
      low <= x <= high for x, (low, high) in zip((0.5, 0), found, strict=True)
    ]
  assert (covered / TRIALS >= 0.93).all()


@pytest.mark.parametrize("shape", [(1, 100, 1), (1, 100, 8), (3, 100, 2), (1, 1, 4)])
def test_an_interval_has_a_width_when_all_are_won_or_lost(shape):
  won = np.ones(shape, bool)
  edge = 1.96**2 / (shape[1] + 1.96**2)
  assert intervals.of_success(won) == pytest.approx((1 - edge, 1), abs=1e-4)
  assert intervals.of_success(~won) == pytest.approx((0, edge), abs=1e-4)
  assert intervals.of_difference(won, won)[1] == min(3 / shape[1], 1)


def test_pass_at_k_and_pass_to_the_k_match_enumeration():
  won = np.arange(6) < np.arange(7)[:, None]
  for k in range(1, 7):
    picks = won[:, [*itertools.combinations(range(6), k)]]
    assert outcomes.passes(won, k, 1) == pytest.approx(picks.any(-1).mean())
    assert outcomes.passes(won, k, k) == pytest.approx(picks.all(-1).mean())


# A model without preferences: each of its four guesses is right one time in nine.
RANDOM = ["--model.name=agents:Bigram", "--rollout.groups=16", "--rollout.group_size=4"]


def run(capsys, *arguments, status=0):
  assert cli.run(["arl-jax", *map(str, arguments)]) == status
  return "".join(capsys.readouterr())


@pytest.mark.slow
def test_an_untrained_model_gets_the_figures_of_chance(tmp_path, capsys):
  more = "--eval.samples=4", "--eval.episodes=1000", "--workdir", tmp_path
  printed = run(capsys, "eval", *RANDOM, *more)
  result, p = json.loads((tmp_path / "eval.json").read_text()), 1 - (8 / 9) ** 4
  assert result["episodes"] == sum(result["endings"].values()) == 4000
  error = math.sqrt(p * (1 - p) / 4000)
  assert result["success"] == pytest.approx(p, abs=3 * error)
  assert np.ptp(result["success_ci"]) == pytest.approx(2 * 1.96 * error, rel=0.05)
  for k in 1, 2, 4:
    assert result["pass@k"][str(k)] == pytest.approx(1 - (1 - p) ** k, abs=0.03)
    assert result["pass^k"][str(k)] == pytest.approx(p**k, abs=0.03)
  assert result["per_success"] == pytest.approx({"turns": 9, "tokens": 9}, abs=0.5)
  assert f"Failures: {result['endings']['turn_limit']} turn limit." in printed


@pytest.mark.slow
def test_test_episodes_do_not_depend_on_the_batch_or_the_samples():
  def played(groups, samples):
    own = {"rollout.groups": groups, "eval.samples": samples, "eval.episodes": 50}
    config = arl_jax.load_config(None, {"model.name": "agents:Bigram"} | own)
    evaluator, states, _ = subjects.untrained(config)
    return evaluator.outcomes(states)

  first, second = played(1, 1), played(3, 2)
  assert len({*first.task.flat}) == 9
  np.testing.assert_array_equal(first.task, second.task[..., :1])
  np.testing.assert_array_equal(
    first.amounts["turns"], second.amounts["turns"][..., :1]
  )


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
  """Two runs of one seed that learn to take a coin. The second is evaluated often."""
  folder = tmp_path_factory.mktemp("pair")
  shared = {"model.name": "agents:Bigram", "env.name": "agents:Greedy"}
  shared |= {"optim.learning_rate": 0.1, "rollout.groups": 2, "eval.episodes": 200}
  for name, own in {
    "a": {"train.steps": 2},
    "b": {"train.steps": 6, "eval.every": 2},
  }.items():
    arl_jax.train(arl_jax.load_config(None, shared | own | {"workdir": folder / name}))
  return folder / "a", folder / "b"


@pytest.mark.slow
@pytest.mark.xdist_group("pair")
def test_scheduled_evaluation_is_evals_own_and_leaves_training_alone(pair):
  plain, lines = map(commands.metrics, pair)
  assert [x["step"] for x in lines if "eval/success" in x] == [2, 4, 6]
  result = arl_jax.evaluate(pair[0])
  assert lines[1]["eval/success"] == result["success"]
  assert lines[1]["eval/success_low"] == result["success_ci"][0]
  assert [{x: y[x] for x in plain[0]} for y in lines[:2]] == plain


@pytest.mark.slow
@pytest.mark.xdist_group("pair")
def test_compare_pairs_the_episodes(pair, capsys, tmp_path):
  printed = run(capsys, "compare", *pair, pair[0], "--out", tmp_path / "rows.json")
  first, better, same = json.loads((tmp_path / "rows.json").read_text())
  gain = better["difference"]["success"]
  assert gain["mean"] == pytest.approx(better["success"] - first["success"])
  # With the same keys, a likelier `take` wins wherever the other did.
  half = 1.972 * math.sqrt(gain["mean"] * (1 - gain["mean"]) / 199)
  assert gain["ci"] == pytest.approx([gain["mean"] - half, gain["mean"] + half], 1e-3)
  assert same["difference"]["success"] == {"mean": 0, "ci": [-0.015, 0.015]}
  assert f"{gain['mean']:+.3f} ({gain['ci'][0]:+.3f} to" in printed


@pytest.mark.slow
@pytest.mark.xdist_group("pair")
def test_what_cannot_be_compared_or_evaluated_is_refused(pair, capsys, tmp_path):
  assert "two or more runs" in run(capsys, "compare", pair[0], status=2)
  run(capsys, "train", *RANDOM, "--train.steps=0", "--workdir", tmp_path)
  assert "Give --env.name" in run(capsys, "compare", pair[0], tmp_path, status=2)
  again = "--config=quickstart", "--workdir", tmp_path
  assert "Leave out --config" in run(capsys, "eval", *again, status=2)


@pytest.mark.parametrize(
  ("preset", "conditions"),
  [
    ("voting", {"search.simulations": 2}),
    ("self_training", {"reflection.attempts": 2, "search.simulations": 2}),
  ],
)
def test_what_only_training_cannot_combine_can_be_evaluated(preset, conditions):
  config = arl_jax.load_config(
    preset, conditions | {"model.name": "agents:Bigram", "demos.steps": 0}
  )
  with pytest.raises(arl_jax.UsageError, match="cannot go with"):
    arl_jax.build(config)
  assert subjects.untrained(config).evaluator.count == 1000


@pytest.mark.slow
@pytest.mark.xdist_group("pair")
def test_other_conditions_are_recorded_and_named(pair, capsys, tmp_path):
  assert arl_jax.evaluate(pair[0])["changed"] == {}
  shaped = shutil.copytree(pair[0], tmp_path / "shaped")
  result = arl_jax.evaluate(shaped, {"reward.step_cost": 0.5, "eval.seed": 3})
  assert result["changed"] == {"reward.step_cost": "0.5"}
  assert "under other conditions" in pathlib.Path(report.write([shaped])).read_text()
  config = shaped / "config.yaml"
  config.write_text(config.read_text().replace("step_cost: 0.0", "step_cost: 0.5"))
  assert "has reward.step_cost=0.5" in run(capsys, "compare", pair[0], shaped)


@pytest.mark.slow
@pytest.mark.xdist_group("pair")
def test_a_result_that_cannot_be_written_is_still_told(pair, capsys, tmp_path):
  copy = shutil.copytree(pair[0], tmp_path / "copy", ignore=lambda *_: ["eval.json"])
  (copy / "eval.json").mkdir()
  printed = run(capsys, "eval", "--workdir", copy, status=2)
  assert "Cannot use" in printed and "95% interval" in printed


def test_a_mistyped_folder_and_a_wider_test_split_are_refused(tmp_path, capsys):
  folder = "--workdir", tmp_path / "run"
  assert "holds no run" in run(capsys, "eval", "--env.name=tally", *folder, status=2)
  run(capsys, "train", *RANDOM, "--env.name=tally", "--train.steps=0", *folder)
  wider = "--env.options.test_share=0.5"
  assert "that it trained on" in run(capsys, "eval", wider, *folder, status=2)
