"""Runs that a release wrote still open, resume, evaluate, replay, report and export.

A folder in `runs/` is named by its format version, was written by the release that
brought in that version, and is never written again. Its `config.yaml` holds every
setting. Each came from `arl-jax train` for three steps, with checkpoints at steps 2
and 3, and then `arl-jax eval`. Afterwards its paths were made relative and its
checksums renewed. The task and example files are in `runs/inputs`.

The models that `1_two_calls` and `1_reward_model` started from are not kept, since a
run must go on without them.
"""

import json
import pathlib
import shutil

import commands
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import load_file

import arl_jax
from arl_jax.config import sources
from arl_jax.run import cli

RUNS = pathlib.Path(__file__).with_name("runs")
NAMES = sorted(x.name for x in RUNS.glob("[0-9]*"))


_SLOW = pytest.mark.slow(first=True)


@pytest.fixture(params=[NAMES[0], *(pytest.param(x, marks=_SLOW) for x in NAMES[1:])])
def stored(request):
  return RUNS / request.param


@pytest.fixture
def workdir(stored, tmp_path, monkeypatch):
  monkeypatch.syspath_prepend(RUNS / "inputs")
  copy = shutil.copytree(stored, tmp_path / "run")
  config = (copy / "config.yaml").read_text()
  (copy / "config.yaml").write_text(config.replace(" inputs/", f" {RUNS}/inputs/"))
  return copy


def run(command, workdir, *more):
  assert cli.run(["arl-jax", command, f"--workdir={workdir}", *more]) == 0


def episodes(workdir):
  files = sorted(workdir.glob("episodes/*.jsonl"))
  return [json.loads(line) for x in files for line in x.read_text().splitlines()]


def test_every_format_version_has_a_run():
  versions = {int(name.partition("_")[0]) for name in NAMES}
  assert versions == set(range(1, sources.FORMAT_VERSION + 1))


def test_one_stored_reply_makes_two_tool_calls():
  first = episodes(RUNS / "1_two_calls")[0]["turns"][0]
  assert first["action"].count("<tool_call>") == first["costs"]["tool_calls"] == 2


def test_it_is_evaluated_as_it_was(stored, workdir):
  then, now = json.loads((stored / "eval.json").read_text()), arl_jax.evaluate(workdir)
  for name in then.keys() & {"step", "success", "turns", "endings", "examples", "won"}:
    assert now[name] == then[name]
  for name in then.keys() & {"return", "loss", "accuracy"}:
    assert now[name] == pytest.approx(then[name], abs=1e-5)


def test_it_resumes_to_the_step_that_it_once_took(stored, workdir):
  shutil.rmtree(workdir / "checkpoints" / "3")
  run("train", workdir)
  then, now = commands.metrics(stored), commands.metrics(workdir)
  assert now[:2] == then[:2]
  got, want = (traverse_util.flatten_dict(x[2]) for x in (now, then))
  for name, value in want.items():
    assert got[name] == pytest.approx(value, abs=1e-5), name
  arrays = commands.checkpoint(workdir, 3)
  for name, x in commands.checkpoint(stored, 3).items():
    np.testing.assert_allclose(arrays[name], x, atol=1e-4, err_msg=name)


def test_it_reports_replays_and_exports(stored, workdir, tmp_path, capsys):
  run("report", workdir)
  page = (workdir / "report.html").read_text()
  assert "grad_norm" in page
  run("export", workdir, f"--out={tmp_path / 'model'}")
  width = json.loads((workdir / "model" / "config.json").read_text())["hidden_size"]
  assert arl_jax.models.pretrained(tmp_path / "model").architecture.width == width
  if not (played := episodes(workdir)):
    assert stored.name.endswith("offline")
    return
  assert played[0]["turns"][0]["observation"].splitlines()[0][:20] in page
  run("replay", workdir)
  assert f"Replayed {len(played)} episodes" in capsys.readouterr().out
  run("export", workdir, f"--out={tmp_path / 'chats.jsonl'}", "--episodes=chat")
  assert (tmp_path / "chats.jsonl").read_text().count("\n") == len(played)


def test_h4_the_export_of_a_trained_lora_run_has_its_adapters_merged(tmp_path):
  stored = shutil.copytree(RUNS / "1_lora_replay", tmp_path / "run")
  run("export", stored, f"--out={tmp_path / 'model'}")
  arrays = commands.checkpoint(stored, 3)
  base = arrays["frozen.model.layers.query.kernel"].reshape(8, 8)
  a, b = (arrays[f"params.model.layers.query.lora_{x}"] for x in "ab")
  change = 16 / 2 * b.reshape(8, 2) @ a.reshape(2, 8)
  assert np.abs(change).max() > 1e-3
  tensors = load_file(tmp_path / "model" / "model.safetensors")
  exported = tensors["model.layers.0.self_attn.q_proj.weight"]
  np.testing.assert_allclose(exported, base + change, atol=1e-6)
