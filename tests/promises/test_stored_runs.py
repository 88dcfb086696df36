"""A run of each format version opens, resumes and reports.

The folders in `runs/` were written by the release that brought in their version, and
are never written again. The paths in Orbax's markers were made relative, and the
checksums renewed. That of version 1 came from:

  arl-jax train --config=quickstart --workdir=tests/promises/runs/1 --train.steps=3 \\
    --model.width=8 --model.layers=1 --model.heads=2 --rollout.groups=2 \\
    --rollout.group_size=2 --algo.name=ppo --algo.kl_coef=0.1 --eval.episodes=32 \\
    --train.checkpoint_every=2 --train.episodes_every=2
  arl-jax eval --workdir=tests/promises/runs/1
"""

import json
import pathlib
import shutil

import commands
import numpy as np
import pytest

import arl_jax
from arl_jax.run import cli
from arl_jax.run.configuration import sources

RUNS = pathlib.Path(__file__).with_name("runs")

pytestmark = pytest.mark.xdist_group("stored_runs")


@pytest.fixture(params=range(1, sources.FORMAT_VERSION + 1))
def stored(request):
  return RUNS / str(request.param)


@pytest.fixture
def workdir(stored, tmp_path):
  return shutil.copytree(stored, tmp_path / "run")


def run(command, workdir, *more):
  assert cli.run(["arl-jax", command, f"--workdir={workdir}", *more]) == 0


def test_it_is_evaluated_as_it_was(stored, workdir):
  then, now = json.loads((stored / "eval.json").read_text()), arl_jax.evaluate(workdir)
  for name in "step", "success", "turns", "endings":
    assert now[name] == then[name]


def test_it_resumes_to_the_step_that_it_once_took(stored, workdir):
  shutil.rmtree(workdir / "checkpoints" / "3")
  run("train", workdir)
  then, now = commands.metrics(stored), commands.metrics(workdir)
  assert now[:2] == then[:2]
  assert {x: now[2][x] for x in then[2]} == pytest.approx(then[2], abs=1e-5)
  weights = commands.checkpoint(workdir, 3)
  for name, x in commands.checkpoint(stored, 3).items():
    np.testing.assert_allclose(weights[name], x, atol=1e-4, err_msg=name)


def test_it_reports_replays_and_exports(workdir, tmp_path, capsys):
  run("report", workdir)
  assert "Guess my secret number" in (workdir / "report.html").read_text()
  run("replay", workdir)
  run("export", workdir, f"--out={tmp_path / 'chats.jsonl'}", "--episodes=chat")
  assert (tmp_path / "chats.jsonl").read_text().count("\n") == 4
  run("export", workdir, f"--out={tmp_path / 'model'}")
  assert arl_jax.models.pretrained(tmp_path / "model").architecture.width == 8
