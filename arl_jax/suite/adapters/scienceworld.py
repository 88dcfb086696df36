"""ScienceWorld's experiments (Wang et al., 2022), on its Java simulator."""

import collections
import contextlib
import functools
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

from arl_jax._utils import imports
from arl_jax._utils.strings import truncate_middle
from arl_jax.errors import InfrastructureError, UsageError, check_at_least, unknown
from arl_jax.hosted.base import HostedEnv, Step, Task
from arl_jax.suite.adapters import shared

_RULES = (
  "Reply with one command, such as: look around, go to ROOM, open X, pick up X, "
  "move X to Y, pour X into Y, activate X, use X on Y, focus on X, wait. Focusing on "
  "the wrong thing loses."
)
_SIMPLIFICATIONS = (
  "easy",
  "noElectricalAction",
  "openContainers",
  "openDoors",
  "selfWateringFlowerPots",
  "teleportAction",
)
_REFUSALS = ("No known action", "Unknown action")
# By default, each JVM may take a quarter of the memory, and threads on every core.
_JAVA_OPTIONS = "-Xmx1g -XX:+UseSerialGC -XX:TieredStopAtLevel=1"
# The simulator keeps things in hash sets. A constant hash makes their order repeat.
_SAME_ORDER = "-XX:+UnlockExperimentalVMOptions -XX:hashCode=2"


class ScienceWorld(HostedEnv):
  """Carry out a school science experiment in ScienceWorld.

  Args:
    task_names: Which of the 30 tasks to play; all if empty.
    simplifications: ScienceWorld's simplifications; `easy` stands for all of them.
    partial_credit: Whether to reward each gain in the score, and not only a win.
    max_commands: The maximum number of commands that `legal` lists.
    max_chars: A longer observation is truncated in the middle.
  """

  def __init__(
    self,
    task_names: list[str] = [],  # noqa: B006
    simplifications: list[str] = ["easy"],  # noqa: B006
    partial_credit: bool = False,
    max_commands: int = 300,
    max_chars: int = 1500,
    max_turns: int = 100,
  ):
    imports.require("scienceworld", "scienceworld")
    imports.program("java", "default-jre-headless")
    from scienceworld.constants import ID2TASK

    check_at_least(1, max_turns=max_turns)
    check_at_least(50, max_commands=max_commands, max_chars=max_chars)
    self._known = list(ID2TASK.values())
    self._simplifications = ",".join(simplifications)
    for name in simplifications:
      if name not in _SIMPLIFICATIONS:
        raise unknown("simplification", name, _SIMPLIFICATIONS)
    self._names = list(dict.fromkeys(task_names)) or self._known
    for name in self._names:
      self._check(name)
    self.max_turns = max_turns
    self._partial_credit = partial_credit
    self._max_commands, self._max_chars = max_commands, max_chars
    self._simulator: Any = None

  def generate(self, test: bool) -> Sequence[Task]:
    return self._splits[test]

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    raise UsageError(
      "ScienceWorld has its own tasks. Leave out --tasks.path, and choose among them "
      "with the option task_names."
    )

  def reset(self, task: Task, seed: int) -> str:
    self._task, self._rewarded = task, 0.0
    self._actions: list[str] = []
    self._gold: list[str] | None = None
    with self._running() as simulator:
      room = self._begin(simulator, gold=False)
      self._goal = simulator.get_task_description()
    return f"{_RULES}\n{self._tidy(room)}\n{self._goal}"

  def step(self, action: str) -> Step:
    self._actions.append(shared.command(action))
    # The package's own step also lists every valid command, which takes far longer.
    with self._running() as simulator:
      text = simulator.server.step(self._actions[-1])
      score = round(simulator.server.getScore(), 2)
      over = simulator.server.getCompleted()
    won = score >= 1
    earned = min(score, 1.0) if self._partial_credit else float(won)
    reward = max(earned - self._rewarded, 0.0)
    self._rewarded += reward
    info = {"success": won, "valid": not text.startswith(_REFUSALS)}
    return Step(self._tidy(text), reward, won or over or score < 0, info=info)

  def legal(self) -> Sequence[str]:
    """The simulator's valid commands; if too many, an equal share for each verb.

    Within a verb, commands that share words with the goal or the inventory come first.
    """
    with self._running() as simulator:
      valid = simulator.get_valid_action_object_combinations_with_templates()
      words = set(re.findall(r"\w+", f"{self._goal} {simulator.inventory()}".lower()))

    def relevance(text: str) -> tuple[float, str]:
      own = re.findall(r"\w+", text.lower())
      return -sum(word in words for word in own) / len(own), text

    verbs = collections.defaultdict(set)
    for entry in valid:
      if entry["action"] != "reset task":
        verbs[entry["template_id"]].add(entry["action"])
    ranked = [sorted(verbs[verb], key=relevance) for verb in sorted(verbs)]
    interleaved = [x for row in itertools.zip_longest(*ranked) for x in row if x]
    return sorted(set(interleaved[: self._max_commands]))

  def expert(self) -> str:
    """The first command of the simulator's gold path that has not been played."""
    if self._gold is None:
      # Only a reload gives the gold path, and that is several times slower.
      with self._running() as simulator:
        self._begin(simulator, gold=True)
        self._gold = simulator.get_gold_action_sequence()
        for action in self._actions:
          simulator.server.step(action)
    left = collections.deque(self._gold)
    for action in self._actions:
      if left and action == shared.command(left[0]):
        left.popleft()
    return left[0] if left else "wait1"

  def close(self) -> None:
    if simulator := self._simulator:
      self._simulator = None
      java = simulator._gateway.java_process
      java.kill()
      java.wait()
      simulator.close()

  def _check(self, name: str) -> None:
    if name not in self._known:
      raise unknown("ScienceWorld task", name, self._known)
    electrical = "power-component" in name or "conductivity" in name
    if electrical and "noElectricalAction" in self._simplifications:
      raise UsageError(
        f"{name} needs electrical actions. Leave it out of task_names, or leave "
        "noElectricalAction out of simplifications."
      )

  @functools.cached_property
  def _splits(self) -> dict[bool, list[Task]]:
    splits: dict[bool, list[Task]] = {False: [], True: []}
    idle = self._simulator is None
    with self._running() as simulator:
      for name in self._names:
        simulator.load(name, 0, self._simplifications)
        for test, numbers in (
          (False, simulator.get_variations_train()),
          (True, simulator.get_variations_test()),
        ):
          splits[test] += [{"name": name, "variation": x} for x in numbers]
    if idle:
      self.close()
    return splits

  @contextlib.contextmanager
  def _running(self) -> Iterator[Any]:
    """The simulator, which is started on first use and again after its JVM dies."""
    from py4j.protocol import Py4JError, Py4JJavaError
    from scienceworld import ScienceWorldEnv

    try:
      if self._simulator is None:
        # It would log a traceback whenever the package closes a JVM that is gone.
        logging.getLogger("py4j").setLevel(logging.CRITICAL)
        options = os.environ.get("JAVA_TOOL_OPTIONS", _JAVA_OPTIONS)
        with mock.patch.dict(os.environ, JAVA_TOOL_OPTIONS=f"{options} {_SAME_ORDER}"):
          self._simulator = ScienceWorldEnv()
      yield self._simulator
    except Py4JJavaError:
      raise
    except (Py4JError, OSError) as error:
      self.close()
      raise InfrastructureError(f"ScienceWorld's JVM stopped: {error}") from None

  def _begin(self, simulator: Any, gold: bool) -> str:
    name, variation = self._task["name"], self._task["variation"]
    simulator.load(name, variation, self._simplifications, generateGoldPath=gold)
    return simulator.server.step("look around")

  def _tidy(self, text: str) -> str:
    text = re.sub(r"\s*\n\s*", "\n", text.strip()).replace("\t", " ")
    return truncate_middle(text, self._max_chars)
