"""The environment `function_calls`, and its grader."""

import json

import jsonschema
import pytest
import resources

from arl_jax.errors import UsageError
from arl_jax.graders.calls import function_calls, gold_calls
from arl_jax.hosted.scripted import play
from arl_jax.suite.calls.function_calls import FunctionCalls
from arl_jax.tools import BadCall, Call, check_call, write_calls

TYPES = {"city": "string", "days": "integer", "limit": "float", "rain": "boolean"}
CASE = {
  "id": "a",
  "question": [[{"role": "user", "content": "Two days of weather in New York?"}]],
  "function": [
    {
      "name": "weather.get",
      "description": "The forecast.",
      "parameters": {
        "type": "dict",
        "properties": {
          **{name: {"type": kind} for name, kind in TYPES.items()},
          "hours": {"type": "tuple", "items": {"type": "integer"}},
          "units": {"type": "dict"},
          "note": {"type": "any"},
        },
        "required": ["city", "days"],
      },
    }
  ],
}
ARGUMENTS = {
  "city": ["New York, NY", "NYC"],
  "days": [2, ""],
  "limit": ["", 1],
  "rain": ["", True],
  "hours": ["", [6, 18]],
  "units": ["", {"heat": ["C"], "wind": ["", "knots"]}],
}
ANSWER = {"id": "a", "ground_truth": [{"weather.get": ARGUMENTS}]}


def written(folder, case=CASE, answer=ANSWER):
  (folder / "possible_answer").mkdir()
  (folder / "possible_answer/cases.json").write_text(json.dumps(answer))
  (folder / "cases.json").write_text(json.dumps(case))
  return str(folder / "cases.json")


def call(**changes):
  return write_calls([Call("weather.get", {"city": "NYC", "days": 2} | changes)])


@pytest.mark.parametrize(
  ("reply", "reward"),
  [
    (call(), 1),
    (call(city="new york ny", limit=1.0, rain=True, hours=[6, 18]), 1),
    (call(units={"heat": "c"}), 1),
    (call(city="York"), 0),
    (call(city=["NYC"]), 0),
    (call(days="2"), 0),
    (call(days=2.0), 0),
    (call(days="1 + 1"), 0),
    (call(days=""), 0),
    (call(limit=True), 0),
    (call(rain=1), 0),
    (call(hours=[18, 6]), 0),
    (call(units={"wind": "knots"}), 0),
    (call(units={"heat": "C", "rain": "mm"}), 0),
    (call(note="Thanks"), 0),
    (call().replace(', "days": 2', ""), 0),
    (call().replace("weather.get", "weather"), 0),
    (call() + call(), 0),
    ("NYC", 0),
  ],
)
def test_calls_are_matched_by_the_leaderboards_rules(tmp_path, reply, reward):
  env = FunctionCalls()
  (task,) = env.load(written(tmp_path), {})
  assert play(env, task, [reply]).reward == reward


def test_parallel_calls_are_paired_in_any_order():
  accepted = json.dumps([{"f": {"x": [1, 2]}}, {"f": {"x": [1]}}])
  replies = [[1, 2], [2, 1], [1, 1], [2, 2], [1]]
  texts = [write_calls(Call("f", {"x": x}) for x in xs) for xs in replies]
  assert [function_calls(x, accepted) for x in texts] == [1, 1, 1, 0, 0]


def test_a_malformed_call_can_be_repaired_but_a_wrong_one_cannot(tmp_path):
  env = FunctionCalls()
  (task,) = env.load(written(tmp_path), {})
  played = play(env, task, [call(days="two"), call()])
  assert "'two' is not of type 'integer'" in played.steps[0].text
  assert not played.steps[0].info["valid"] and played.success
  assert not play(env, task, [call(days=3), call()]).success


def test_answers_are_found_by_an_option_or_in_the_case(tmp_path):
  path = written(tmp_path)
  expected = FunctionCalls().load(path, {})
  folder = (tmp_path / "possible_answer").rename(tmp_path / "gold")
  with pytest.raises(UsageError, match=r"--env\.options\.answers"):
    FunctionCalls().load(path, {})
  for answers in (folder, folder / "cases.json"):
    assert FunctionCalls(str(answers)).load(path, {}) == expected
  (tmp_path / "cases.json").write_text(json.dumps(CASE | ANSWER))
  assert FunctionCalls().load(path, {}) == expected


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"id": "b"}, "No answer has the id 'b'"),
    ({"question": CASE["question"] * 2}, "single-turn"),
    ({"function": "f"}, "a list of"),
    ({"function": [{"name": "f", "parameters": {"type": "HashMap"}}]}, "Java"),
    ({"function": [{"name": "f"}]}, "Unknown function"),
    ({"ground_truth": [{"weather.get": {"days": 2}}]}, "accepted values"),
  ],
)
def test_a_bad_case_is_named(tmp_path, change, message):
  with pytest.raises(UsageError, match=f"cases.json.*{message}"):
    FunctionCalls().load(written(tmp_path, CASE | change), {})


def bfcl(category):
  path = resources.shared(f"data/bfcl/BFCL_v4_{category}.json")
  return FunctionCalls().load(str(path), {})


@pytest.mark.parametrize(
  ("category", "count"), [("simple_python", 350), ("multiple", 200), ("parallel", 200)]
)
def test_all_gold_calls_are_rewarded_and_changed_ones_are_not(category, count):
  env, tasks = FunctionCalls(), bfcl(category)
  assert len(tasks) == sum(play(env, task).success for task in tasks) == count
  for task in tasks:
    first, *rest = gold = gold_calls(task["accepted"])
    assert play(env, task, [write_calls(reversed(gold))]).success
    name, value = next(iter(first.arguments.items()))
    other = value + 1234 if type(value) in (int, float) else "something else"
    changed = Call(first.name, first.arguments | {name: other})
    for calls in ([changed, *rest], rest, [first, *gold]):
      assert play(env, task, [write_calls(calls)]).reward == 0


@pytest.mark.slow
def test_all_functions_become_json_schema_which_few_gold_calls_break():
  broken = set()
  for task in bfcl("simple_python") + bfcl("multiple") + bfcl("parallel"):
    for x in task["tools"]:
      jsonschema.Draft202012Validator.check_schema(x["function"]["parameters"])
    for gold in gold_calls(task["accepted"]):
      try:
        check_call(gold, task["tools"])
      except BadCall as error:
        print(task["id"], error)
        broken.add(task["id"])
  assert broken == {"simple_python_307"}
