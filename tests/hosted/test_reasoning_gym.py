"""Reasoning Gym's real generators and scorers, in the real sandbox."""

import collections
import importlib.util
import shutil
import time

import pytest

from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.hosted.scripted import play
from arl_jax.suite.adapters.reasoning_gym import ReasoningGym

pytestmark = [
  pytest.mark.skipif(
    not (importlib.util.find_spec("reasoning_gym") and shutil.which("bwrap")),
    reason="reasoning-gym or bubblewrap is not installed",
  ),
  pytest.mark.xdist_group("reasoning_gym"),
]


@pytest.fixture(scope="module")
def env():
  small = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
  env = ReasoningGym(
    ["chain_sum", "countdown", "simple_integration"],
    {"chain_sum": small},
    train_tasks=120,
    test_tasks=30,
    seconds=2.0,
  )
  env.reset({"prompt": ""}, 0)  # So that one process serves all the tests.
  yield env
  env.close()


def test_gold_wins_and_wrong_answers_do_not(env):
  for task in env.generate(True)[:6]:
    assert play(env, task).reward == 1
    assert play(env, task, ["<answer>987654</answer>"]).reward == 0


def test_only_the_last_answer_counts(env):
  task = env.generate(True)[0]
  right, wrong = f"<answer>{task['answer']}</answer>", "<answer>99</answer>"
  said = [task["answer"], wrong + right, right + wrong, f"{task['answer']} or 99"]
  assert [play(env, task, [x]).reward for x in said] == [1, 1, 0, 0]
  assert not play(env, task, ["1" * 10**6]).steps[0].info["valid"]


def test_the_scorer_accepts_another_form_of_the_answer(env):
  task = env.generate(True)[2]
  assert play(env, task, [f"7 + {task['answer']}"]).reward == 1


def test_no_problem_is_on_both_sides(env):
  train, test = ({x["prompt"] for x in env.generate(y)} for y in (False, True))
  assert train.isdisjoint(test) and 80 < len(train) < 120


def test_code_earns_nothing_and_a_hang_costs_only_its_own_answer(env, tmp_path):
  task, mark = env.generate(True)[2], tmp_path / "ran"
  code = f"open({str(mark)!r}, 'w').close() or {task['answer']}"
  assert play(env, task, [code]).reward == 0 and not mark.exists()
  start = time.monotonic()
  assert play(env, task, ["9**9**9**9"]).reward == 0
  assert time.monotonic() - start < 10
  assert play(env, task).reward == 1


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"datasets": []}, "at least one"),
    ({"config": {"max_terms": 3}}, "under names from datasets"),
    ({"config": {"chain_sum": {"seed": 3}}}, "Leave seed and size out"),
    ({"seconds": 0}, "above 0"),
  ],
)
def test_bad_options(options, message):
  with pytest.raises(UsageError, match=message):
    ReasoningGym(**options)


@pytest.mark.slow
def test_bad_names_and_settings():
  with pytest.raises(UsageError, match="Did you mean 'chain_sum'"):
    ReasoningGym(["chainsum"]).generate(False)
  with pytest.raises(UsageError, match=r"terms.*Check its config"):
    ReasoningGym(config={"chain_sum": {"terms": 2}}).generate(False)


@pytest.mark.slow
def test_a_dead_scorer_is_a_fault_and_starts_again(env):
  task = env.generate(True)[0]
  env.reset(task, 0)
  env._server.kill()
  with pytest.raises(InfrastructureError):
    env.step("1")
  assert play(env, task).reward == 1


@pytest.mark.slow
def test_gold_and_wrong_answers_of_20_data_sets():
  names = """basic_arithmetic binary_matrix caesar_cipher chain_sum countdown
    family_relationships gcd intermediate_integration knights_knaves leg_counting
    mini_sudoku number_sorting polynomial_multiplication prime_factorization puzzle24
    shortest_path simple_equations spiral_matrix string_insertion syllogism"""
  env, wins = (
    ReasoningGym(names.split(), train_tasks=20, test_tasks=100),
    collections.Counter(),
  )
  try:
    for task in env.generate(True):
      wins["tasks"] += 1
      wins["gold"] += play(env, task).reward
      wins["wrong"] += play(env, task, ["-987654"]).reward
  finally:
    env.close()
  assert wins == {"tasks": 100, "gold": 100, "wrong": 0}
