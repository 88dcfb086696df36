"""The recipes: each a preset, its tasks, and a grader that forgives the format."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Callable
from typing import Any

from arl_jax.graders import sql
from experiments.granite import splits
from experiments.granite.playing import Episode


@dataclasses.dataclass(frozen=True)
class Recipe:
  """The preset `granite_NAME` on one dataset.

  Attributes:
    split: Reads the dataset.
    forgiven: Whether a lost episode would have been won, but for its format.
    settings: Further settings, given the folder of the datasets.
  """

  split: Callable[[pathlib.Path], splits.Splits]
  forgiven: Callable[[Episode], bool]
  settings: Callable[[pathlib.Path], dict[str, Any]] = lambda _: {}


def _databases(data: pathlib.Path) -> dict[str, Any]:
  options = {"database_dir": str(data / "spider/database"), "held_out_share": 0}
  return {f"env.options.{name}": x for name, x in options.items()}


def wrote_the_query(episode: Episode) -> bool:
  """Whether any reply has the right query, submitted or not."""
  task = episode["task"]
  with contextlib.closing(sql.Database(task["file"], 5.0)) as database:
    for turn in episode["turns"]:
      reply = sql.unfenced(turn["command"])
      query = reply[max(reply.lower().find("select"), 0) :]
      with contextlib.suppress(sql.QueryError):
        if database.matches(query, task["gold"]):
          return True
  return False


def made_no_valid_call(episode: Episode) -> bool:
  """Every malformed reply is forgiven, so this overstates the format's part."""
  return not all(x["valid"] for x in episode["turns"])


RECIPES = {
  "sql": Recipe(splits.spider, wrote_the_query, _databases),
  "function_calls": Recipe(splits.bfcl, made_no_valid_call),
}
