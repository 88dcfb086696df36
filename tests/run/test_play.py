"""A run with demonstrations, a mixture, a curriculum and shaping; and `play`."""

import io

import commands
import pytest

import arl_jax
from arl_jax.run import cli

pytestmark = pytest.mark.xdist_group("play")

SETTINGS = {
  "model.width": 16,
  "model.layers": 1,
  "env.name": "guess+recall",
  "env.options": {"recall": {"difficulty": 2, "questions": 1, "test_share": 0}},
  "algo.rounds": 2,
  "rollout.groups": 8,
  "rollout.group_size": 4,
  "reward.token_cost": 0.01,
  "curriculum.adaptive": True,
  "curriculum.target": 0,
  "curriculum.rate": 1,
  "curriculum.pool": 4,
  "demos.steps": 30,
  "demos.episodes": 64,
  "demos.batch": 8,
  "demos.learning_rate": 0.02,
}


def play(capsys, *flags, status=0):
  assert cli.run(["arl-jax", "play", *flags]) == status
  printed = capsys.readouterr()
  return printed.err if status else printed.out


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
  """Trained in two goes."""
  path = tmp_path_factory.mktemp("mixed")
  for steps in (0, 12):
    settings = SETTINGS | {"workdir": path, "train.steps": steps}
    arl_jax.train(arl_jax.load_config("quickstart", settings))
  return path


@pytest.mark.slow
def test_rl_starts_from_the_demonstrations(workdir):
  learned, start = (
    commands.checkpoint(workdir / "demos", 30),
    commands.checkpoint(workdir, 0),
  )
  weights = [name for name in start if name.startswith("params.")]
  assert weights
  assert all((start[name] == learned[name]).all() for name in weights)
  losses = [line["loss"] for line in commands.metrics(workdir / "demos")]
  assert losses[-1] < losses[0] / 3


@pytest.mark.slow
def test_members_and_reward_components_are_logged_apart(workdir):
  lines = commands.metrics(workdir)
  for x in lines:
    wins = sum(
      x[f"{m}/episodes"] * (x[f"{m}/success"] or 0) for m in ("guess", "recall")
    )
    assert x["success"] == pytest.approx(wins / x["episodes"]) == x["reward/success"]
    assert x["reward/token_cost"] == pytest.approx(
      -0.01 * x["sampled_tokens"] / x["episodes"]
    )
    assert x["return"] == pytest.approx(x["success"] + x["reward/token_cost"], abs=1e-5)
  assert lines[0]["recall/difficulty"] == 1 < lines[-1]["recall/difficulty"]


@pytest.mark.slow
def test_watching_a_run(capsys, workdir):
  printed = play(capsys, f"--workdir={workdir}", "--eval.episodes=2")
  assert printed.count("Step 12, one episode") == 2
  assert "  agent | " in printed


def test_a_person_plays_and_may_leave(capsys, monkeypatch):
  monkeypatch.setattr("sys.stdin", io.StringIO("what?\n" + "UP\n" * 9 + "left\n"))
  printed = play(
    capsys, "--env.name=frozenlake", "--env.options.hole_share=0", "--eval.episodes=9"
  )
  assert printed.startswith("    env | You are P on a frozen lake.")
  assert printed.count("env | Invalid.") == 1
  assert printed.count(", return ") >= 1


def test_watching_the_expert(capsys):
  printed = play(capsys, "--player=expert")
  assert "  agent | 5\n" in printed
  assert printed.endswith("Success, return 1.00\n\n")


def test_bad_flags(capsys):
  assert "Did you mean 'expert'?" in play(capsys, "--player=expret", status=2)
  assert "its own config" in play(capsys, "--workdir=x", "--player=random", status=2)
