"""ALFWorld's household games (Shridhar et al., 2021)."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from arl_jax._utils import imports
from arl_jax.data import records
from arl_jax.errors import InfrastructureError, UsageError, check_at_least, unknown
from arl_jax.hosted.base import HostedEnv, Step, Task
from arl_jax.suite.adapters import alfworld_expert, shared

_RULES = (
  "Reply with one command: go to R, open R, take X from R, {put}, clean X with R, "
  "heat X with R, cool X with R, use X."
)
_PUT = re.compile(r"(?:put|move) (.+?) (?:in/on|in|on|to) (.+)")
_MAX_BYTES = 2**24
_IS_TEST = {
  "train": False,
  "valid_train": False,
  "valid_seen": True,
  "valid_unseen": True,
}


class AlfWorld(HostedEnv):
  """Do a household task in one of ALFWorld's text games.

  Args:
    task_types: Which of the six types of task to load; all if empty.
    expert_searches: Whether the expert has to look for objects, as the agent does.
  """

  def __init__(
    self,
    task_types: list[str] = [],  # noqa: B006
    max_turns: int = 50,
    expert_searches: bool = False,
  ):
    imports.require("textworld", "alfworld")
    imports.require("fast_downward", "alfworld")
    check_at_least(1, max_turns=max_turns)
    known = list(alfworld_expert.TYPES.values())
    for name in task_types:
      if name not in known:
        raise unknown("task type", name, known)
    self.max_turns = max_turns
    self._types = list(task_types) or known
    self._searches = expert_searches
    self._game: Any = None

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    folder = Path(path).expanduser().resolve()
    if folder.is_file():
      raise UsageError(
        f"{path} is a file, and ALFWorld needs a folder of games. Unpack an archive "
        "with tar -xf or unzip, and name a folder in it, like json_2.1.1/valid_train."
      )
    tasks = []
    for file in sorted(folder.rglob("game.tw-pddl")):
      if (task := _read(file)) and task["type"] in self._types:
        splits = [x for x in file.relative_to(folder).parts if x in _IS_TEST]
        tasks.append(task | {"test": _IS_TEST[splits[0]] if splits else None})
    if not tasks:
      raise UsageError(
        f"There is no solvable game.tw-pddl of the chosen task_types under {path}. "
        "Name a folder of ALFWorld's games, such as json_2.1.1/valid_train."
      )
    return tasks

  def generate(self, test: bool) -> Sequence[Task]:
    raise UsageError(
      "ALFWorld needs games. Name their folder, as in "
      "--tasks.path=json_2.1.1/valid_train."
    )

  def identity(self, task: Task) -> str:
    return task["digest"]

  def held_out(self, task: Task) -> bool | None:
    return task["test"]

  def reset(self, task: Task, seed: int) -> str:
    from arl_jax.suite.adapters.alfworld_game import Game

    self._game = self._game or Game()
    try:
      text = self._game.start(task["path"])
    except OSError as error:
      raise InfrastructureError(f"Cannot read the game: {error}") from None
    return f"{_RULES.format(put=task['put'])}\n{text}"

  def step(self, action: str) -> Step:
    command = shared.command(action)
    spellings = [command]
    if put := _PUT.fullmatch(command):
      spellings += [put.expand(r"put \1 in/on \2"), put.expand(r"move \1 to \2")]
    for spelling in spellings:
      if spelling in self._game.moves:
        text, won = self._game.play(spelling), self._game.won()
        return Step(text, float(won), won)
    return Step("Nothing happens.", info={"valid": False})

  def legal(self) -> Sequence[str]:
    return sorted(self._game.moves)

  def expert(self) -> str:
    game, goal = self._game, alfworld_expert.read_goal(self._game.problem)
    searched = game.searched if self._searches else None
    return alfworld_expert.next_command(goal, game.facts(), game.moves, searched)

  def close(self) -> None:
    if self._game:
      self._game.close()
      self._game = None


def _read(file: Path) -> Task | None:
  """The task of a game file, or `None` if the game is marked as unsolvable."""
  text = records.read_text(file, _MAX_BYTES)
  try:
    game = json.loads(text)
    if not game.get("solvable", True):
      return None
    problem, grammar, _ = (game[x] for x in ("pddl_problem", "grammar", "pddl_domain"))
    goal = alfworld_expert.read_goal(problem)
  except (ValueError, RecursionError, KeyError, AttributeError) as error:
    cause = f"it has no {error}" if isinstance(error, KeyError) else error
    raise UsageError(
      f"{file} is not an ALFWorld game: {cause}. Unpack it again, or remove it."
    ) from None
  return {
    "path": str(file),
    "type": alfworld_expert.TYPES[goal.mark],
    "digest": hashlib.sha256(problem.encode()).hexdigest(),
    "put": "move X to R" if '"move {o} to {r}"' in grammar else "put X in/on R",
  }
