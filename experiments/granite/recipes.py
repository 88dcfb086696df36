"""The recipes: each a preset, its tasks, and a grader that forgives the format."""

import contextlib
import dataclasses
import pathlib
import re
from collections.abc import Callable
from typing import Any

from arl_jax import graders, sandbox, tools
from arl_jax.graders import sql
from experiments.granite import splits
from experiments.granite.playing import Episode

_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


@dataclasses.dataclass(frozen=True)
class Recipe:
  """The preset `granite_NAME` on one dataset.

  Attributes:
    split: Reads the dataset.
    forgiven: Whether a lost episode would have been won, but for its format, where an
      episode can show that.
    held_out: The most held-out tasks that are played.
    seeds: How many seeds are trained.
    settings: Further settings, given the folder of the datasets.
  """

  split: Callable[[pathlib.Path], splits.Splits | splits.Games]
  forgiven: Callable[[Episode], bool] | None = None
  held_out: int = 128
  seeds: int = 1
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


def reached_the_number(episode: Episode) -> bool:
  """Whether the answer is the last number of a reply, or the result of a program.

  A program is run again, and its result is the value of its last line, printed or not.
  """
  for turn in episode["turns"]:
    results = [turn["command"]]
    with contextlib.suppress(tools.BadCall):
      calls = tools.parse_calls(turn["command"], {"python": {}})
      results = [_result(str(x.arguments.get("code"))) for x in calls] or results
    for last in (y for x in results for y in _NUMBER.findall(x)[-1:]):
      if graders.math_answer(f"\\boxed{{{last}}}", episode["task"]["answer"]):
        return True
  return False


def _result(code: str) -> str:
  *lines, last = code.strip().splitlines() or [""]
  value = last.removeprefix("return ")
  if assigned := re.match(r"(\w+) *=[^=]", last):
    lines, value = [*lines, last], assigned[1]
  for program in ("\n".join([*lines, f"print({value})"]), code):
    if not (ran := sandbox.python(program)).status:
      return ran.output
  return ""


RECIPES = {
  # A reply that defines the function does not show how it would have been called.
  "agent": Recipe(splits.bfcl_simple, seeds=3),
  "maths": Recipe(splits.gsm8k, reached_the_number, held_out=96),
  "sql": Recipe(splits.spider, wrote_the_query, settings=_databases),
  "function_calls": Recipe(splits.bfcl, made_no_valid_call),
  # Every command from a menu is valid, so there is nothing to forgive.
  "alfworld": Recipe(splits.alfworld, held_out=48),
}
