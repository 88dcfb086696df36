"""Mixtures, evaluation sets and adaptive task choice, for hosted environments."""

import collections
import json
import random

import commands
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arl_jax
from arl_jax import UsageError
from arl_jax.config import flags
from arl_jax.data import order
from arl_jax.rollout.base import Tasks
from arl_jax.run import cli
from arl_jax.trajectory import Ending, edited

pytestmark = pytest.mark.xdist_group("sources")


@pytest.fixture
def config(tmp_path):
  """Two task files, a Python environment and an evaluation set."""
  rows = "".join(f"Easy {i}?,a\n" for i in range(30))
  (tmp_path / "easy.csv").write_text("Q,answer\n" + rows)
  for name, count in ("hard", 20), ("exam", 3):
    rows = (json.dumps({"prompt": f"{name} {i}?", "answer": "b"}) for i in range(count))
    (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
  sources = {
    "exam": {"path": tmp_path / "exam.jsonl", "weight": 0},
    "easy": {"path": tmp_path / "easy.csv", "columns": {"prompt": "Q"}, "weight": 2},
    "hard": {"path": tmp_path / "hard.jsonl", "options": {"grader": "f1"}},
    "coin": {"env": "python_envs:Coin"},
  }
  settings = {
    "env.name": "tasks",
    "env.options.max_turns": 1,
    "tasks.sources": sources,
    "tasks.test_share": 0.2,
    "model.width": 16,
    "model.layers": 1,
    "agent.command_tokens": 2,
    "rollout.groups": 4,
    "rollout.group_size": 2,
    "train.episodes_every": 1,
  }

  def load(**more):
    config = arl_jax.load_config("hosted_guess", settings)
    more = {name.replace("__", "."): x for name, x in more.items()}
    return arl_jax.config.sources.override(arl_jax.config.root.flatten(config), more)

  return load


@pytest.mark.parametrize("seed", range(30))
def test_streams_get_their_share_from_any_position(seed):
  rng = random.Random(seed)
  weights = [rng.choice([0, 0.1, 1, 3, rng.random()]) for _ in range(4)] + [0.5]
  whole, first = order.interleaved(weights, 0, 300), rng.randrange(290)
  assert order.interleaved(weights, first, 10) == whole[first : first + 10]
  for i, weight in enumerate(weights):
    places = [place for stream, place in whole if stream == i]
    assert places == [*range(len(places))]
    assert abs(len(places) - 300 * weight / sum(weights)) < 2.5


def test_each_source_is_drawn_by_weight_in_whole_passes(config):
  built = arl_jax.build(config())
  tasks = built.play.env.tasks
  assert (tasks.names, built.play.members) == (
    ("easy", "hard", "coin", "exam"),
    tasks.names[:3],
  )
  assert [x.env.max_turns for x in tasks.sources] == [1, 1, 2, 1]
  drawn = tasks.draw((5,), 0, 400, False)
  sources = [tasks.find(x, False)[0] for x in drawn]
  assert collections.Counter(sources) == {0: 200, 1: 100, 2: 100}
  for source in range(3):
    counts = collections.Counter(x for x in drawn if tasks.find(x, False)[0] == source)
    assert len(counts) == len(tasks.sources[source].splits[0])
    assert max(counts.values()) - min(counts.values()) <= 1
  tested = tasks.draw((5,), 0, len(tasks.test), True)
  assert sorted(tested) == [*range(len(tasks.test))]
  assert [tasks.find(x, True)[0] for x in tested[:4]] == [0, 1, 2, 3]
  assert "exam: 0 to train on, in 0% of the groups, and 3 held out" in built.notes()[0]


@pytest.mark.slow(first=True)
def test_a_mixture_reports_each_source_and_resumes_exactly(config, tmp_path, capsys):
  more = {"eval__every": 3, "curriculum__adaptive": True}
  one, two = tmp_path / "one", tmp_path / "two"
  want = arl_jax.train(config(workdir=one, train__steps=6, **more))
  arl_jax.train(config(workdir=two, train__steps=2, **more))
  assert cli.run(["", "train", f"--workdir={two}", "--train.steps=6"]) == 0
  lines = commands.metrics(one)
  assert lines == commands.metrics(two)
  jax.tree.map(
    np.testing.assert_array_equal, *(commands.checkpoint(x, 6) for x in (one, two))
  )
  assert want.step == 6
  for line in lines:
    assert [line[f"{x}/episodes"] for x in ("easy", "hard", "coin")] == [4, 2, 2]
    assert line["easy/turns"] == 1 and "exam/success" not in line
  assert {"eval/exam/success", "eval/coin/success"} <= lines[2].keys()

  for command in "eval", "replay", "report":
    assert cli.run(["", command, f"--workdir={one}"]) == 0
  assert "  exam: success 0.000, 95% interval 0.000 to" in capsys.readouterr().out
  result = json.loads((one / "eval.json").read_text())
  assert (result["exam/episodes"], result["coin/episodes"]) == (3, 8)
  added = {"tasks.sources.seen": {"path": tmp_path / "hard.jsonl", "weight": 0}}
  result = arl_jax.evaluate(one, added)
  assert (
    result["seen/episodes"] == 20 == result["leaked_tasks"] + result["hard/episodes"]
  )


def test_flags_and_names_with_a_plus_make_sources(tmp_path, config):
  argv = ["", "--tasks.sources.A.path=007", "--tasks.sources.A.options.max_turns=2"]
  given = flags.parse([*argv, "--tasks.sources.b={weight: 0.5}"])[1]
  assert arl_jax.load_config(None, given).tasks.sources == {
    "A": {"path": "007", "options": {"max_turns": 2}},
    "b": {"weight": 0.5},
  }
  settings = {
    "env.name": "tasks+hosted_guess",
    "env.options": {"weights": [1, 3], "hosted_guess": {"max_turns": 3}},
    "tasks.path": tmp_path / "hard.jsonl",
  }
  tasks = arl_jax.build(arl_jax.load_config("hosted_guess", settings)).play.env.tasks
  assert tasks.names == ("tasks", "hosted_guess")
  assert [(x.config.weight, x.env.max_turns) for x in tasks.sources] == [(1, 6), (3, 3)]
  settings = {"tasks.sources.exam": {"env": "python_envs:Coin", "weight": 0}}
  tasks = arl_jax.build(arl_jax.load_config("hosted_guess", settings)).play.env.tasks
  assert tasks.names == ("main", "exam")


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"easy__wieght": 1}, "tasks.sources.easy: Unknown .* Did you mean 'weight'"),
    ({"easy__weight": -1}, "weight takes a number of at least 0, not -1"),
    ({"easy__weight": ".inf"}, "weight takes a number"),
    ({"easy": "a.csv"}, "takes entries such as"),
    ({"reward": {}}, "Choose another name"),
    ({"coin__env": "guess"}, "The source coin: guess-v0 is no single hosted"),
    ({"hard__options__graders": "f1"}, "The source hard: Unknown option"),
    ({"exam__test_path": "a.csv"}, "only for evaluation"),
    ({"more": {}}, "The source more: .*--tasks.sources.more.path"),
  ],
)
def test_a_wrong_source_is_refused_by_name(config, change, message):
  with pytest.raises(UsageError, match=message):
    arl_jax.build(config(**{f"tasks__sources__{x}": y for x, y in change.items()}))


def test_a_solved_task_gives_way_to_an_unsolved_one_of_its_source(config):
  more = {"curriculum__solved_after": 2, "curriculum__revisit": 0.25}
  built = arl_jax.build(config(curriculum__adaptive=True, **more))
  hook, starts = built.hooks._hooks["solved_tasks"], built.play.env.tasks.starts(False)
  blank = built.play.blank(arl_jax.rollout.blank.Shape(8, 8))
  context = arl_jax.HookContext(hook.init(blank), {}, 0, jax.random.key(0), {}, None)

  def see(tasks, endings):
    seeds = jnp.repeat(jnp.array([[x, 1] for x in tasks], jnp.uint32), 2, 0)
    batch = edited(
      blank, "episodes", task_seed=seeds, ending=jnp.ravel(jnp.array(endings))
    )
    hook.after_rollout(context, batch)
    return context.state[:4].tolist()

  won, lost, fault = Ending.SUCCESS, Ending.FAILURE, Ending.ENVIRONMENT_ERROR
  groups = [won, won], [won, lost], [won, fault], [fault, fault]
  assert see(range(4), groups) == [1, 0, 1, 0]
  assert see([0, 2, 1, 3], groups) == [2, 1, 0, 0]

  # All of the second source is solved, and all of the first but tasks 1 and 3.
  context.state = context.state.at[: starts[2]].set(2).at[jnp.array([1, 3])].set(0)
  drawn = np.repeat([0, 3, starts[1]], 2000)
  tasks = Tasks(np.uint32(np.c_[drawn, drawn * 0 + 1]), None, {})
  first, second, third = np.reshape(
    hook.choose_tasks(context, tasks).seed[:, 0], (3, -1)
  )
  np.testing.assert_allclose(
    np.bincount(first) / 2000, [0.25, 0.375, 0, 0.375], atol=0.04
  )
  assert {*second.tolist()} == {3} and {*third.tolist()} == {starts[1]}


@pytest.mark.slow
def test_a_run_stops_drawing_the_tasks_that_it_always_solves(tmp_path):
  settings = {
    "env.name": "python_envs:Raising",
    "env.options.even": True,
    "model.width": 16,
    "rollout.group_size": 2,
    "curriculum.adaptive": True,
    "curriculum.revisit": 0,
    "train.steps": 5,
    "workdir": tmp_path,
  }
  arl_jax.train(arl_jax.load_config("hosted_guess", settings))
  lines = commands.metrics(tmp_path)
  assert lines[0]["success"] > 0 == lines[2]["success"] == lines[4]["success"]
  assert lines[4]["solved_tasks"] == pytest.approx(5 / 11)
