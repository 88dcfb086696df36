"""ScienceWorld on its real simulator."""

import shutil

import pytest

from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.hosted.scripted import play
from arl_jax.suite.adapters.scienceworld import ScienceWorld

pytest.importorskip("scienceworld")
pytestmark = [
  pytest.mark.skipif(not shutil.which("java"), reason="Java is not installed"),
  pytest.mark.xdist_group("scienceworld"),
]
TASK = {"name": "find-living-thing", "variation": 0}


@pytest.fixture(scope="module")
def env():
  env = ScienceWorld(task_names=[TASK["name"]], max_commands=60)
  yield env
  env.close()


def test_the_gold_path_wins_and_a_wrong_focus_loses(env):
  gold = play(env, TASK)
  assert gold.success and gold.reward == 1
  wrong = play(env, TASK, ["", "fly", "focus on air"], seed=1)
  assert wrong.first == gold.first
  assert [step.info["valid"] for step in wrong.steps] == [False, False, True]
  assert wrong.steps[-1].terminated and wrong.reward == 0 and not wrong.success


def test_legal_is_bounded_and_keeps_what_the_goal_names(env):
  assert "red box in the kitchen" in env.reset(TASK, 0)
  assert "teleport to kitchen" in env.legal()
  env.step("teleport to kitchen")
  legal = env.legal()
  assert 50 <= len(legal) <= 60
  assert any(x.startswith("move") and x.endswith("to red box") for x in legal)
  assert env.step("open door").text.startswith("Ambiguous")
  assert "0" in env.legal()


def test_the_official_split(env):
  train, test = ([x["variation"] for x in env.generate(y)] for y in (False, True))
  assert (train, test) == (list(range(150)), list(range(225, 300)))


def test_bad_input(env):
  with pytest.raises(UsageError, match="Did you mean 'boil'"):
    ScienceWorld(task_names=["boill"])
  with pytest.raises(UsageError, match="Did you mean 'openDoors'"):
    ScienceWorld(simplifications=["opendoor"])
  with pytest.raises(UsageError, match="needs electrical"):
    ScienceWorld(simplifications=["noElectricalAction"])
  with pytest.raises(UsageError, match="task_names"):
    env.load("tasks.csv", {})


@pytest.mark.slow
def test_one_jvm_serves_until_it_dies_and_partial_credit_sums_to_1():
  env = ScienceWorld(partial_credit=True)
  try:
    env.reset(TASK, 0)
    java = env._simulator._gateway.java_process
    env.reset(TASK, 1)
    assert env._simulator._gateway.java_process is java
    java.kill()
    with pytest.raises(InfrastructureError, match="JVM"):
      env.step("look around")
    gold = play(env, TASK)
    assert gold.reward == pytest.approx(1) and 0 < gold.steps[-1].reward < 1
    java = env._simulator._gateway.java_process
  finally:
    env.close()
  assert java.poll() is not None


@pytest.mark.slow
def test_gold_and_wrong_plays_of_10_variations():
  names = [
    "melt",
    "use-thermometer",
    "power-component",
    "test-conductivity",
    "find-animal",
    "find-plant",
    "chemistry-mix",
    "chemistry-mix-paint-secondary-color",
    "lifespan-longest-lived",
    "identify-life-stages-2",
  ]
  env, results = ScienceWorld(task_names=names), {}
  try:
    for task in {x["name"]: x for x in env.generate(True)}.values():
      gold = play(env, task)
      short = play(env, task, gold.said[:-1])
      wrong = play(env, task, ["focus on air"])
      assert gold.first == short.first == wrong.first
      results[task["name"]] = gold.reward, short.reward, wrong.reward
  finally:
    env.close()
  assert results == dict.fromkeys(names, (1, 0, 0))
