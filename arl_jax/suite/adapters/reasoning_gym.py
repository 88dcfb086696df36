"""Reasoning Gym's generated problems (Stojanovski et al., 2025)."""

import functools
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from arl_jax import sandbox
from arl_jax._utils import imports
from arl_jax.errors import InfrastructureError, UsageError, unknown
from arl_jax.hosted.base import HostedEnv, Step, Task
from arl_jax.suite.adapters import shared

_RULES = "Put your final answer between <answer> and </answer>."
_MAX_ANSWER = 10_000
_TIMEOUT = 120.0  # Seconds for a reply, the first of which imports the library.


class ReasoningGym(HostedEnv):
  """Answer a generated problem from Reasoning Gym, which its own scorer marks.

  Args:
    datasets: The names of the data sets, whose problems alternate.
    config: For a data set's name, its settings.
    partial_credit: Whether a score below 1 is given as the reward.
    train_tasks: The number of seeds to train on.
    test_tasks: The number of other seeds to test on.
    seconds: The scorer's time limit. An answer that exceeds it scores 0.
  """

  max_turns = 1

  def __init__(
    self,
    datasets: list[str] = ["chain_sum"],  # noqa: B006
    config: dict[str, Any] = {},  # noqa: B006
    partial_credit: bool = False,
    train_tasks: int = 1000,
    test_tasks: int = 200,
    seconds: float = 5.0,
  ):
    imports.require("reasoning_gym", "reasoning_gym")
    sandbox.check()
    if not datasets:
      raise UsageError("Name at least one data set in datasets, such as chain_sum.")
    for name, settings in config.items():
      if name not in datasets or not isinstance(settings, dict):
        raise UsageError(
          "config holds settings under names from datasets, as in "
          f"{{{datasets[0]}: {{NAME: VALUE}}}}. {name!r} does not fit."
        )
      if {"seed", "size"} & set(settings):
        raise UsageError("Leave seed and size out of config. Use train_tasks instead.")
    if not 0 < seconds <= 60:
      raise UsageError(f"seconds must be above 0 and at most 60, not {seconds}.")
    self._datasets, self._config = datasets, config
    self._partial_credit, self._seconds = partial_credit, seconds
    self._seeds = shared.seeds(train_tasks, test_tasks)
    self._server: sandbox.Process | None = None

  def generate(self, test: bool) -> Sequence[Task]:
    return self._splits[test]

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    raise UsageError(
      "Reasoning Gym makes its own tasks. Leave out --tasks.path, and choose among "
      "them with the option datasets."
    )

  def reset(self, task: Task, seed: int) -> str:
    self._task = task
    if self._server is None:
      self._ask({})  # The slow import must not count against a step's time.
    return f"{task['prompt'].strip()}\n{_RULES}"

  def step(self, action: str) -> Step:
    answer = action.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    if not 0 < len(answer) <= _MAX_ANSWER:
      text = f"An answer must have from 1 to {_MAX_ANSWER:,} characters."
      return Step(text, terminated=True, info={"valid": False})
    request = self._request(self._task["dataset"], self._task["seed"])
    reply = self._ask(request | {"answer": answer, "seconds": self._seconds})
    if reply.get("prompt") != self._task["prompt"]:
      cause = reply.get("error", "it came out differently")
      raise InfrastructureError(f"The problem could not be made again: {cause}")
    right = reply["score"] >= 1 - 1e-9
    partial = min(1.0, max(0.0, reply["score"])) if self._partial_credit else 0.0
    text, reward = ("Correct.", 1.0) if right else ("Wrong.", partial)
    return Step(text, reward, True, info={"answer": answer})

  def expert(self) -> str:
    if self._task["answer"] is None:
      raise UsageError(
        f"{self._task['dataset']} gives no reference answers. Give demonstrations in "
        "--data.path."
      )
    return f"<answer>{self._task['answer']}</answer>"

  def close(self) -> None:
    if self._server:
      self._server.close()
      self._server = None

  @functools.cached_property
  def _splits(self) -> dict[bool, list[Task]]:
    """Test and training tasks. A problem that both generate is only for testing."""
    idle = self._server is None
    try:
      known = self._ask({})["names"]
      for name in self._datasets:
        if name not in known:
          raise unknown("data set", name, known)
      test, train = (self._problems(self._seeds[x]) for x in (True, False))
    finally:
      if idle:
        self.close()
    if not (unseen := [task for prompt, task in train.items() if prompt not in test]):
      raise UsageError(
        "Every training problem is also a test problem. Lower test_tasks, or widen the "
        "ranges in config."
      )
    return {True: list(test.values()), False: unseen}

  def _problems(self, seeds: range) -> dict[str, Task]:
    tasks: dict[str, Task] = {}
    for index, seed in enumerate(seeds):
      name = self._datasets[index % len(self._datasets)]
      reply = self._ask(self._request(name, seed))
      if "error" in reply:
        raise UsageError(f"{name} made no problem: {reply['error']}. Check its config.")
      tasks.setdefault(reply["prompt"], reply | {"dataset": name, "seed": seed})
    return tasks

  def _request(self, name: str, seed: int) -> dict[str, Any]:
    return {"dataset": name, "config": self._config.get(name, {}), "seed": seed}

  def _ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
    if self._server is None:
      source = Path(__file__).with_name("reasoning_gym_server.py").read_text()
      self._server = sandbox.start([sys.executable, "-c", source])
    try:
      self._server.write(json.dumps(request).encode() + b"\n", _TIMEOUT)
      reply = json.loads(self._server.read_until(b"\n", _TIMEOUT))
    except (OSError, EOFError) as error:
      exceeded = self._server.exceeded
      self.close()
      if exceeded and "answer" in request:
        return {"prompt": self._task["prompt"], "score": 0.0}
      raise InfrastructureError(f"Reasoning Gym's process stopped: {error!r}") from None
    if not request and "error" in reply:
      self.close()
      raise UsageError(
        f"Reasoning Gym does not load in the sandbox: {reply['error']}. Install it in "
        "this Python's own site-packages."
      )
    return reply
