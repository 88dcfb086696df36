"""One ALFWorld game at a time, on TextWorld's PDDL engine.

TextWorld's own `PddlEnv` translates a game four times to start it, and parses a
template for every admissible command at every step. This drives the same state and
grammar, but translates and parses only once.
"""

import collections
import functools
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import fast_downward
from textworld.envs.pddl.logic import GameLogic, PddlState
from textworld.generator.game import EntityInfo

_GOAL = re.compile(r'Your task is to: [^"]*')
_SHOWING = "gotolocation", "openobject", "examinereceptacle"
_logic = functools.lru_cache(maxsize=2)(GameLogic)
_translate = functools.lru_cache(maxsize=4)(fast_downward.pddl2sas)


class Game:
  """The engine, with the game that was last started.

  Attributes:
    problem: The game's PDDL problem.
    moves: The engine's action for each admissible command.
    searched: The receptacles whose contents the player has been shown.
  """

  def __init__(self) -> None:
    # Each load maps another 34 MB copy of the library, so all games share one.
    self._library = fast_downward.load_lib()
    self._commands: dict[tuple[str, ...], str] = {}
    self.moves: dict[str, Any] = {}
    self.searched: set[str] = set()

  def start(self, path: str) -> str:
    """Starts a game, and returns its view of the room and its goal."""
    data = json.loads(Path(path).read_bytes())
    self.problem: str = data["pddl_problem"]
    # Games' grammars differ only in the goal, so without it they are parsed once.
    logic = _logic(data["pddl_domain"], _GOAL.sub("GOAL", data["grammar"]))
    # The translator overwrites sys.argv. Its second, optimized translation is for the
    # planner, which is never run.
    with mock.patch.object(sys, "argv", []):
      translated = _translate(data["pddl_domain"], self.problem)
    with mock.patch.object(fast_downward, "pddl2sas", lambda *_, **__: translated):
      self._state = PddlState(self._library, self.problem, logic)
    self._grammar = logic.grammar
    types = {x.name: x.type for fact in self._state.facts for x in fact.arguments}
    self._entities = {}
    for key, name in _readable(types).items():
      entity = self._entities[key] = EntityInfo(key, types[key])
      entity.name, entity.definite, entity.indefinite = name, "the", "a"
    self._commands.clear()
    self.searched.clear()
    self._list_moves()
    goal = "".join(_GOAL.findall(data["grammar"])[:1])
    return f"{self._render('#look.feedback#', {})}\n{goal}"

  def play(self, command: str) -> str:
    """Plays one of `moves`, and returns the game's reply."""
    action = self.moves[command]
    self._state.apply(action)
    self._list_moves()
    if action.name in _SHOWING:
      place = next(x.name for p, x in action.mapping.items() if p.name == "r")
      facts = self.facts()
      if ("openable", place) not in facts or ("opened", place) in facts:
        self.searched.add(place)
    return self._render(action.feedback_rule, action.mapping)

  def won(self) -> bool:
    return bool(self._state.check_goal())

  def facts(self) -> set[tuple[str, ...]]:
    """The facts that hold, each as a predicate and its arguments."""
    return {(fact.name, *fact.names) for fact in self._state.facts}

  def close(self) -> None:
    fast_downward.close_lib(self._library)

  def _list_moves(self) -> None:
    self.moves = {}
    for action in self._state.all_applicable_actions():
      template = action.command_template
      words = re.findall(r"\w+", template)
      key = (template, *(x.name for p, x in action.mapping.items() if p.name in words))
      if key not in self._commands:
        self._commands[key] = self._render(template, action.mapping)
      self.moves.setdefault(self._commands[key], action)

  def _render(self, template: str, mapping: dict[Any, Any]) -> str:
    context = {
      "state": self._state,
      "facts": (),
      "variables": {p.name: self._entities[x.name] for p, x in mapping.items()},
      "mapping": mapping,
      "entity_infos": self._entities,
    }
    return self._grammar.derive(template, context).strip()


def _readable(keys: Iterable[str]) -> dict[str, str]:
  """ALFWorld's names: `mug_bar_COORDINATES` is `mug 1`, counting from the last."""
  counts: collections.Counter[str] = collections.Counter()
  names = {}
  for key in sorted(keys, reverse=True):
    kind, placed, _ = key.partition("_bar_")
    if placed:
      kind += "basin" if "basin" in key else ""
      counts[kind] += 1
    names[key] = f"{kind} {counts[kind]}" if placed else key
  return names
