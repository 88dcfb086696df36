"""The general environment: a file of tasks, some tools and a grader."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from arl_jax import graders, imports
from arl_jax.errors import InfrastructureError, UsageError, unknown
from arl_jax.hosted.base import HostedEnv, Step, Task, column
from arl_jax.tools import Toolbox

_GRADERS = ("exact_match", "f1", "math_answer")


class Tasks(HostedEnv):
  """Your own task file, tools and grader.

  The agent calls tools for as long as it likes. A reply without a call is its answer.
  """

  def __init__(
    self,
    tools: list[str | Callable[..., Any]] | str | Callable[..., Any] = "",
    mcp: list[str] | str = "",
    grader: str | Callable[..., float] = "exact_match",
    instructions: str = "When you know the answer, reply with the answer alone.",
    max_turns: int = 6,
    max_reply: int = 1000,
    mcp_timeout: float = 20.0,
  ) -> None:
    """Checks the options.

    Args:
      tools: Functions as `module:function`, in a list or with commas between them.
      mcp: MCP servers, each a command or a URL.
      grader: `exact_match`, `f1`, `math_answer`, or a `module:function` of
        `(response, answer)`, which also gets the task if it has a parameter `task`.
      instructions: Text that goes before each prompt.
      max_turns: Replies in an episode, with the final answer.
      max_reply: The characters that the tools' results of one turn may take.
      mcp_timeout: The seconds that an MCP server has for a call.
    """
    self.max_turns = checked_turns(max_turns)
    if isinstance(tools, str):
      tools = [x.strip() for x in tools.split(",") if x.strip()]
    self._toolbox = Toolbox(
      _listed(tools), _listed(mcp), max_reply=max_reply, mcp_timeout=mcp_timeout
    )
    self._grader = _grader(grader)
    self._built_in = grader in _GRADERS
    self._takes_task = "task" in inspect.signature(self._grader).parameters
    self._instructions = instructions
    self._task: Task = {}

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    tasks = super().load(path, columns)
    # A server that does not work would otherwise fail every episode, one by one.
    try:
      self.tools()
    except InfrastructureError as error:
      raise UsageError(str(error)) from None
    finally:
      self.close()
    return tasks

  def parse(self, row: Mapping[str, Any]) -> Task:
    prompt = column(row, "prompt", "question", "problem")
    if not isinstance(prompt, str):
      raise UsageError(f"Its prompt is a {type(prompt).__name__}. Make it text.")
    answer = row.get("answer") if self._takes_task else column(row, "answer")
    if self._built_in:
      answer = [*map(str, answer)] if isinstance(answer, list) else str(answer)
    return {**row, "prompt": prompt, "answer": answer}

  def reset(self, task: Task, seed: int) -> str:
    self._task = task
    self.tools()  # Starts the servers, so that no step is timed for that.
    return f"{self._instructions}\n\n{task['prompt']}".strip()

  def tools(self) -> Sequence[Mapping[str, Any]]:
    return self._toolbox.schemas()

  def step(self, action: str) -> Step:
    reply = self._toolbox.run(action)
    # An answer such as `[]` looks like a bad call, and must still be possible to give.
    if reply and (reply.calls or action.strip() != self._task.get("answer")):
      return Step(reply.text, info=reply.info)
    extra = {"task": self._task} if self._takes_task else {}
    reward = _reward(self._grader(action, self._task.get("answer"), **extra))
    return Step("Correct." if reward >= 1 else "Not correct.", reward, True)

  def expert(self) -> str:
    answer = self._task.get("answer")
    if answer in (None, ""):
      return super().expert()
    return str(answer[0] if self._built_in and isinstance(answer, list) else answer)

  def close(self) -> None:
    self._toolbox.close()


def checked_turns(max_turns: int, least: int = 1) -> int:
  """The option `max_turns`, if it leaves room to solve a task."""
  if max_turns < least:
    raise UsageError(f"max_turns must be at least {least}, not {max_turns}.")
  return max_turns


def _listed(value: Any) -> list[Any]:
  if isinstance(value, list | tuple):
    return list(value)
  return [value] if value else []


def _grader(grader: str | Callable[..., float]) -> Callable[..., float]:
  found = grader
  if isinstance(grader, str) and ":" in grader:
    found = imports.load(grader)
  elif isinstance(grader, str):
    if grader not in _GRADERS:
      hint = f"Choose from {', '.join(_GRADERS)}, or give yours as module:function."
      raise unknown("grader", grader, _GRADERS, hint)
    if grader == "math_answer":
      imports.require("math_verify", "math")
    found = getattr(graders, grader)
  if callable(found) and not inspect.iscoroutinefunction(found):
    signature = inspect.signature(found)
    try:
      signature.bind("", "", **{"task": {}} if "task" in signature.parameters else {})
    except TypeError:
      pass
    else:
      return found
  raise UsageError(
    f"The grader {getattr(grader, '__name__', grader)} must be a plain function of "
    "(response, answer) or (response, answer, task)."
  )


def _reward(value: Any) -> float:
  if hasattr(value, "__float__") and math.isfinite(value):
    return float(value)
  raise InfrastructureError(
    f"The grader returned {value!r:.40}. Make it return a finite number or a bool."
  )
