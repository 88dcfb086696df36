"""Finds the grader that an option names, and applies it to a task."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from arl_jax import graders, sandbox
from arl_jax._utils import imports
from arl_jax.errors import UsageError, unknown
from arl_jax.hosted.base import Task, checked_reward

_CODE_BLOCK = re.compile(r"^```.*\n((?s:.*?))(?:^```|\Z)", re.MULTILINE)


class Grader:
  """A built-in or user-defined reward function, with `options` as extra arguments.

  Attributes:
    built_in: Its name in `arl_jax.graders`; empty if it is user-defined.
    needs_answer: Whether it needs the task to have a reference answer.
  """

  def __init__(
    self, grader: str | Callable[..., float], options: Mapping[str, Any]
  ) -> None:
    self._name = name = getattr(grader, "__name__", grader)
    self.built_in = grader if isinstance(grader, str) and ":" not in grader else ""
    if self.built_in:
      grader = _built_in(self.built_in)
    elif isinstance(grader, str):
      grader = imports.load(grader)
    if not callable(grader) or inspect.iscoroutinefunction(grader):
      raise UsageError(f"The grader {name} must be a function, and not an async one.")
    signature = inspect.signature(grader)
    self._function, self._options = grader, options
    self._context = signature.parameters.keys() & {"task", "question"} - set(options)
    self.needs_answer = not self._context
    given, named = self._arguments("", {"prompt": ""})
    try:
      signature.bind(*given, **named)
    except TypeError as error:
      raise UsageError(
        f"Cannot call the grader {name} ({error}). It must be a function of (response, "
        "answer), with any other arguments in --env.options.grader_options."
      ) from None

  def __call__(self, response: str, task: Task) -> float:
    """The reward of a final answer."""
    given, named = self._arguments(response, task)
    value = self._function(*given, **named)
    if value is None:  # As from `match and match[0] == answer`.
      return 0.0
    return checked_reward(f"The grader {self._name}", value)

  def _arguments(self, response: str, task: Task) -> tuple[list[Any], dict[str, Any]]:
    given = [response, task.get("answer")]
    if self.built_in == "python_tests":
      given[0] = (_CODE_BLOCK.findall(response) or [response])[-1]
    elif self.built_in == "judge":
      given[1] = "" if given[1] is None else str(given[1])
    elif self.built_in == "reward_model":
      given.pop()
    context = {"task": task, "question": task["prompt"]}
    return given, {**{x: context[x] for x in self._context}, **self._options}


def _built_in(name: str) -> Callable[..., float]:
  if name not in graders.__all__:
    hint = (
      f"Choose from {', '.join(graders.__all__)}, or give yours as module:function."
    )
    raise unknown("grader", name, graders.__all__, hint)
  if name == "math_answer":
    imports.require("math_verify", "math")
  elif name == "python_tests":
    sandbox.check()
  return getattr(graders, name)
