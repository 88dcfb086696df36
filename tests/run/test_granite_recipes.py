"""The splits and the lenient graders of `experiments.granite`."""

import json
import pathlib
import sqlite3

import pytest
import resources

from arl_jax.graders.calls import gold_calls
from envs import agent_python_call
from experiments.granite import recipes, splits


def episode(task, *replies):
  return {"task": task, "turns": [{"command": x, "valid": True} for x in replies]}


@pytest.mark.parametrize(
  ("split", "column", "sizes"),
  [
    (splits.spider, "db_id", [429, 82, 150]),
    (splits.bfcl, "question", [80, 20, 100]),
    (splits.bfcl_simple, "name", [222, 34, 94]),
    (splits.gsm8k, "question", [1909, 200, 1219]),
  ],
)
def test_nothing_that_is_held_out_is_trained_on(split, column, sizes):
  parts = split(resources.shared("data"))
  assert [len(x) for x in parts] == sizes
  train, validation, test = ({str(x[column]) for x in part} for part in parts)
  assert not (train & validation or train & test or validation & test)


def test_only_the_training_tasks_are_filtered():
  parts = splits.spider(resources.shared("data"))
  joins = [any(" join " in x["query"].lower() for x in part) for part in parts]
  assert joins == [False, True, True]


@pytest.mark.parametrize(
  ("replies", "right"),
  [
    (["SELECT min(x) FROM t", "Sorry. SELECT x FROM t ORDER BY x DESC LIMIT 1"], True),
    (["```sql\nSELECT max(x) FROM t\n```", "DESCRIBE t"], True),
    (["SELECT min(x) FROM t", "SELECT y FROM t", "submit"], False),
  ],
)
def test_a_right_query_is_forgiven_in_any_turn(tmp_path, replies, right):
  database = sqlite3.connect(file := tmp_path / "a.sqlite")
  database.executescript("CREATE TABLE t(x); INSERT INTO t VALUES (1), (2);")
  database.close()
  task = {"file": str(file), "gold": "SELECT max(x) FROM t"}
  assert recipes.wrote_the_query(episode(task, *replies)) == right


AREA = {
  "function": [
    {
      "name": "shape.area",
      "parameters": {
        "type": "dict",
        "properties": {"sides": {"type": "tuple"}, "unit": {"type": "string"}},
        "required": ["sides"],
      },
    }
  ],
  "ground_truth": [{"shape.area": {"sides": [[2, 3]], "unit": ["cm", ""]}}],
}


@pytest.mark.parametrize(
  ("reply", "earned"),
  [
    ("shape.area(sides=[2, 3], unit='cm')", 1.25),
    ("```python\nshape.area((2, 3))\n```", 1.25),
    ("shape.area([2, 4])", 0.25),
    ("shape.area()", 0.25),
    ("shape.area([2, 4], sides=[2, 3])", 0),
    ("shape.area([2, 3], 'cm', 1)", 0),
    ("shape.area(**{'sides': [2, 3]})", 0.25),
    ("shape.area([2, abs(3)])", 0),
    ("shape.area({2, 3})", 0),
    ("area([2, 3])", 0),
    ("def area(sides=(2, 3)):\n  return max(sides)", 0),
    ("", 0),
  ],
)
def test_the_agent_pays_for_one_right_call_alone(reply, earned):
  rewards = agent_python_call.rewards(AREA, reply)
  assert rewards["format"] + rewards["right"] == earned
  assert rewards["success"] == (earned > 1)


def test_the_agent_accepts_every_answer_of_bfcl():
  for part in splits.bfcl_simple(resources.shared("data")):
    for task in part:
      (call,) = gold_calls(task["ground_truth"])
      given = ", ".join(f"{name}={x!r}" for name, x in call.arguments.items())
      assert agent_python_call.rewards(task, f"{call.name}({given})")["success"]
      assert call.name in agent_python_call.messages(task)[1]["content"]


def program(code):
  call = json.dumps({"name": "python", "arguments": {"code": code}})
  return f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize(
  ("replies", "right"),
  [
    (["Twice 600 is $1,200."], True),
    (["1200 less 1 is 1199."], False),
    ([program("x = 600\ntotal = 2 * x"), "Sorry."], True),
    ([program("x = 600\nreturn 2 * x")], True),
    ([program("print('Total:', 2400 / 2)"), "It is 5."], True),
    ([program("x = 1200\nx + 1")], False),
    ([program("1200 +")], False),
  ],
)
def test_a_right_number_is_forgiven_unprinted_or_unboxed(replies, right):
  assert recipes.reached_the_number(episode({"answer": "1200"}, *replies)) == right


def test_games_are_unpacked_into_their_published_splits(tmp_path):
  paths = splits.written(splits.alfworld, resources.shared("data"), tmp_path)
  games = {x: len([*pathlib.Path(y).rglob("*.tw-pddl")]) for x, y in paths.items()}
  assert games == {"train": 200, "validation": 140, "test": 134}
