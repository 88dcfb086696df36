"""Whole runs on hosted environments."""

import contextlib
import gc
import json
import os
import pathlib
import resource

import commands
import jax
import numpy as np
import pytest

import arl_jax
from arl_jax import UsageError
from arl_jax.hosted.source import Source
from arl_jax.hosted.taskset import TaskSet
from arl_jax.run import build, cli
from arl_jax.run.setup import resolving
from arl_jax.run.training.jitted_step import JittedStep

pytestmark = pytest.mark.xdist_group("hosted_runs")

COIN = {
  "env.name": "python_envs:Coin",
  "model.width": 16,
  "model.layers": 1,
  "rollout.groups": 2,
  "rollout.group_size": 4,
  "rollout.cohorts": 1,
  "rollout.choices": 4,
  "algo.correction": "token",
  "train.episodes_every": 1,
}


def config(workdir="", **more):
  more = {name.replace("__", "."): value for name, value in more.items()}
  return arl_jax.load_config("hosted_guess", COIN | {"workdir": workdir} | more)


def tasks_played(workdir):
  files = sorted((workdir / "episodes").glob("*.jsonl"))
  return [json.loads(x.read_text().splitlines()[0])["task_seed"][0] for x in files]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
  workdir = tmp_path_factory.mktemp("straight")
  return workdir, arl_jax.train(config(workdir, train__steps=8))


@pytest.mark.slow(first=True)
def test_a_resumed_run_has_the_same_tasks_samples_and_weights(straight, tmp_path):
  arl_jax.train(config(tmp_path, train__steps=3))
  state = arl_jax.train(config(tmp_path, train__steps=8))
  jax.tree.map(np.testing.assert_array_equal, state, straight[1])
  assert commands.metrics(tmp_path) == commands.metrics(straight[0])
  first_groups = tasks_played(tmp_path)
  assert first_groups == tasks_played(straight[0])
  assert len({*first_groups[:4]}) == len({*first_groups[4:]}) == 4
  assert first_groups[:4] != first_groups[4:]
  assert max(x["logprob_gap"] for x in commands.metrics(tmp_path)) < 1e-5
  last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
  assert (
    0 < last["rollout_seconds"] + last["update_seconds"] < last["step_seconds"] + 1e-3
  )
  assert all(
    0 < last[f"{x}_utilization"] <= 1 for x in ("token", "cache", "update_token")
  )


@pytest.mark.slow
def test_other_tasks_are_refused_on_resuming(straight, monkeypatch):
  monkeypatch.setattr("python_envs.Coin.generate", lambda *_: [{"side": "a"}])
  with pytest.raises(UsageError, match="tasks are not those"):
    arl_jax.train(config(straight[0], train__steps=9))


@pytest.mark.slow
def test_eval_plays_each_held_out_task_once_and_play_shows_one(straight, capsys):
  result = arl_jax.evaluate(straight[0])
  assert (result["episodes"], result["leaked_tasks"]) == (8, 0)
  assert result["success"] == result["won"].count("1") / 8 == result["reward/task"]
  assert cli.run(["", "play", f"--workdir={straight[0]}", "--eval.episodes=8"]) == 0
  shown = capsys.readouterr().out
  assert all(shown.count(f"Task {i}: say") == i % 2 for i in range(16))


@pytest.mark.slow
def test_running_ahead_bounds_staleness_and_corrects_for_it(straight, tmp_path):
  arl_jax.train(config(tmp_path, rollout__ahead=2, train__steps=6))
  lines = commands.metrics(tmp_path)
  assert [x["staleness"] for x in lines] == [0, 1, 2, 0, 1, 2]
  assert lines[0] == pytest.approx(commands.metrics(straight[0])[0], abs=1e-5)
  assert tasks_played(tmp_path) == tasks_played(straight[0])[:6]
  for line in lines:
    assert (abs(line["importance_weight"] - 1) > 1e-5) == bool(line["staleness"])
    assert (
      line["logprob_gap"] is None if line["staleness"] else line["logprob_gap"] < 1e-5
    )
  record = json.loads((tmp_path / "episodes/000006.jsonl").read_text().splitlines()[0])
  assert max(record["contexts"][0]["version"]) == 3
  ahead = arl_jax.build(config(rollout__ahead=1, algo__correction="auto"))
  assert ahead._algorithm.correction == "token"


@pytest.mark.slow(first=True)
def test_it_learns_through_faults_and_holds_no_more_at_step_200_than_at_20():
  settings = config(
    env__options={"faults": 0.04, "hangs": 0.01}, rollout__step_timeout=0.5
  )
  with contextlib.closing(arl_jax.build(settings)) as built:
    program, lines, held = JittedStep(built, settings), [], {}
    state = program.init()
    for step in range(1, 201):
      inputs, of_host = program.feed(state)
      state, metrics, _ = program.step(state, *inputs)
      lines.append(of_host | {"success": float(metrics["success"])})
      if step not in (20, 200):
        continue
      gc.collect()  # What earlier tests left.
      memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
      if statm := [*pathlib.Path("/proc/self").glob("statm")]:
        memory = int(statm[0].read_text().split()[1])
      held[step] = len(jax.live_arrays()), len(os.listdir("/dev/fd")), memory
  kinds = "crash", "exception", "timeout"
  assert held[200][0] == held[20][0]
  assert held[200][1] <= held[20][1] + 8  # A dead worker's socket is closed.
  assert held[200][2] < 1.1 * held[20][2]
  assert min(sum(x[f"faults/{k}"] for x in lines) for k in kinds) > 5
  assert np.mean([x["success"] for x in lines[-50:]]) > 0.8


def test_demonstrations_have_the_tokens_of_the_rollout_across_contexts(monkeypatch):
  monkeypatch.setattr("python_envs.Acting.generate", lambda *_: [{"do": "long"}])
  monkeypatch.setattr("arl_jax.hosted.scripted.succeeded", lambda _: True)
  settings = config(
    env__name="python_envs:Acting",
    algo__name="sft",
    algo__correction="auto",
    data__expert_episodes=1,
    data__test_share=0,
    rollout__context=128,
    rollout__kept_turns=1,
  )
  fitter, _ = build.assemble(resolving.resolve(settings), None)
  decode = fitter.policy.actions.chat.vocabulary.decode
  rows = [row for (row,) in fitter.dataset.train]
  assert len(rows) > 1
  assert max(len(row.ids) for row in rows) <= 128
  assert "".join(decode(x.ids[x.labels > 0]) for x in rows) == "left<|end|>" * 7
  start = "<|user|>Go long. Your luck is 0.<|end|><|assistant|>left<|end|><|user|>Turn"
  assert all(decode(row.ids).startswith(start) for row in rows)


@pytest.mark.slow
def test_an_interrupted_rollout_can_be_played_again(straight, monkeypatch):
  with contextlib.closing(arl_jax.build(config())) as built:
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
      patch.setattr(built.play.engine, "tick", lambda *_: 1 / 0)
      built.rollout(straight[1])
    assert built.rollout(straight[1]).episodes.turns.min() >= 1


def test_a_test_task_that_occurs_in_training_is_reported(tmp_path):
  (tmp_path / "a.csv").write_text("Q,A\nTwo  and two?,4\nJames?,007\n")
  (tmp_path / "b.jsonl").write_text(
    '{"q": "Two and two?", "a": 4}\n{"q": "?", "a": 1}\n'
  )
  built = arl_jax.build(
    config(
      env__name="tasks",
      tasks__path=tmp_path / "a.csv",
      tasks__test_path=tmp_path / "b.jsonl",
      tasks__columns__prompt="Q",
      tasks__columns__answer="a",
    )
  )
  assert built.play.env.tasks.train[1]["answer"] == "007"
  assert "1 of the held-out tasks also occur in training" in built.notes()[0]
  # Held out anew, a task that a run was trained on is still a leak.
  (source,) = built.play.env.tasks.sources
  other = source.config._replace(path=tmp_path / "c.csv")
  (tmp_path / "c.csv").write_text("Q,A\nThree?,3\n")
  later = TaskSet([Source(source.plain, source.recipe, other)])
  assert (later.leaked(), later.leaked({"": source.config})) == ([], ["Two and two?"])


@pytest.mark.parametrize(
  ("settings", "message"),
  [
    ({"seeds": 2}, "only a compiled environment takes seeds"),
    ({"perturb__noise": 0.1}, "only a compiled environment takes the perturb"),
    ({"env__name": "guess", "rollout__schedule": "eager"}, "only a hosted"),
    ({"curriculum__revisit": 0.5}, "needs --curriculum.adaptive"),
    ({"curriculum__adaptive": True, "curriculum__rate": 0.5}, "Leave them out"),
    ({"rollout__ahead": 1, "algo__name": "dapo"}, "cannot run ahead"),
    ({"algo__replay_groups": 2}, "--rollout.context"),
    ({"env__name": "guess", "rollout__ahead": 1}, "guess-v0 is compiled"),
    ({"env__name": "guess", "rollout__cache_tokens": 99}, "guess-v0 is compiled"),
    (
      {"rollout__cache_tokens": 99, "rollout__context": 128},
      "Raise --rollout.cache_tokens",
    ),
    ({"env__name": "guess", "tasks__path": "a.csv"}, "guess-v0 is compiled"),
    ({"env__name": "guess+hosted_guess"}, "hosted_guess is hosted"),
    ({"env__name": "tasks"}, "--tasks.path"),
    ({"env__name": "tasks", "tasks__path": "none.csv"}, "Cannot read none.csv"),
  ],
)
def test_what_cannot_work_is_refused_with_the_reason(settings, message):
  with pytest.raises(UsageError, match=message):
    arl_jax.build(config(**settings))


@pytest.mark.slow
def test_rounds_replay_and_a_pool_of_tasks_work_on_hosted_batches(tmp_path):
  settings = config(
    tmp_path,
    algo__name="dapo",
    algo__replay_groups=2,
    curriculum__pool=4,
    rollout__context=128,
    rollout__group_size=2,
    train__steps=8,
  )
  state = arl_jax.train(settings)
  lines = commands.metrics(tmp_path)
  assert max(x["rounds"] for x in lines) > 1
  assert all(x["episodes"] == 4 * x["rounds"] for x in lines)
  assert max(x["logprob_gap"] for x in lines) < 1e-5
  assert state.carried["curriculum"]["score"].max() > 0
