"""The splits and the lenient graders of `experiments.granite`."""

import sqlite3

import pytest
import resources

from experiments.granite import recipes, splits


def episode(task, *replies):
  return {"task": task, "turns": [{"command": x, "valid": True} for x in replies]}


@pytest.mark.parametrize(
  ("split", "column", "sizes"),
  [(splits.spider, "db_id", [429, 82, 150]), (splits.bfcl, "question", [80, 20, 100])],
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
