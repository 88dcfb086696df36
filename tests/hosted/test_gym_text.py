"""The adapter, on real Gymnasium and GEM environments."""

import importlib.util
import re

import pytest

from arl_jax.errors import UsageError
from arl_jax.hosted.scripted import play
from arl_jax.suite.adapters.gym_text import Gem, GymText

gymnasium = pytest.importorskip("gymnasium")
needs_gem = pytest.mark.skipif(
  not importlib.util.find_spec("gem"), reason="gem-llm is not installed"
)
CORRIDOR = "envs.gym_example:Corridor-v0"


def walk(first):
  rooms, goal, here = re.search(
    r": (.*?)\. Stop in the (\w+).*in the (\w+)", first, re.S
  ).groups()
  steps = rooms.split(", ").index(goal) - rooms.split(", ").index(here)
  return ["right"] * steps + ["left"] * -steps + ["stop"]


def test_gold_and_wrong_plays_of_100_seeds():
  env = GymText(CORRIDOR, kwargs={"rooms": 6}, legal_key="commands", test_tasks=100)
  tasks = env.generate(True)
  assert not {x["seed"] for x in tasks} & {x["seed"] for x in env.generate(False)}
  assert sum(play(env, x, walk(env.reset(x, 1))).success for x in tasks) == 100
  assert sum(play(env, x, ["stop"]).reward for x in tasks) == 0


def test_legal_commands_and_invalid_ones():
  env = GymText(CORRIDOR, kwargs={"rooms": 2}, legal_key="commands", instructions="Go!")
  first = env.reset({"seed": 0}, 0)
  assert first.startswith("Go!\n") and env.legal() == walk(first)
  assert not env.step("jump \N{SNOWMAN}").info["valid"]


def test_a_dictionary_observation_is_read_and_clipped():
  def nested():
    env = gymnasium.make(CORRIDOR)
    return gymnasium.wrappers.TransformObservation(env, lambda x: {"text": x}, None)

  gymnasium.register("Nested-v0", nested)
  env = GymText("Nested-v0", observation_key="text", max_chars=50)
  first = env.reset({"seed": 0}, 0)
  assert len(first) <= 50 and first.startswith("From left") and env.legal() is None
  with pytest.raises(UsageError, match="observes dict, not text"):
    GymText("Nested-v0").generate(False)


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({}, "option id"),
    ({"id": "Nowhere-v0"}, "module:id"),
    ({"id": "no_module:Corridor-v0"}, "no_module"),
    ({"id": "CartPole-v1"}, "not text"),
    ({"id": CORRIDOR, "kwargs": {"doors": 1}}, "doors"),
    ({"id": CORRIDOR, "legal_key": "command"}, "Did you mean 'commands'"),
    ({"id": CORRIDOR, "train_tasks": 10**9}, "at most"),
  ],
)
def test_bad_options(options, message):
  with pytest.raises(UsageError, match=message):
    GymText(**options).generate(False)


def test_seeds_from_a_file(tmp_path):
  (path := tmp_path / "seeds.csv").write_text("seed\n7\n")
  assert GymText(CORRIDOR).load(str(path), {}) == [{"seed": 7}]
  path.write_text("seed\n-7\n")
  with pytest.raises(UsageError, match="seed must be"):
    GymText(CORRIDOR).load(str(path), {})


@needs_gem
@pytest.mark.slow
def test_gem_gold_and_wrong_plays_of_100_seeds():
  env = Gem("game:GuessTheNumber-v0-easy", test_tasks=100)
  gold = wrong = 0
  for task in env.generate(True):
    left = list(range(1, 11))

    def halve(text, left=left):
      if hint := re.search(r"is (higher|lower) than (\d+)", text):
        sign = 1 if hint[1] == "higher" else -1
        left[:] = [x for x in left if sign * (x - int(hint[2])) > 0]
      return f"\\boxed{{{left[len(left) // 2]}}}"

    played = play(env, task, halve)
    gold += played.success and played.reward == 1
    assert played.first == env.reset(task, 5)
    wrong += play(env, task, ["\\boxed{11}"] * 20).success
  assert (gold, wrong) == (100, 0)


@needs_gem
@pytest.mark.slow
def test_gem_shows_the_board_and_refuses_what_runs_code():
  assert "board layout" in Gem("game:Sudoku-v0-easy").reset({"seed": 0}, 0)
  for name in ("rg:countdown", "code:Taco8k"):
    with pytest.raises(UsageError, match="outside the sandbox"):
      Gem(name).generate(False)
  with pytest.raises(UsageError, match="Did you mean 'game:Sudoku-v0-easy'"):
    Gem("game:Sudoku-easy").generate(False)
