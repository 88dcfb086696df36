"""Choose functions and their arguments, on BFCL's single-turn cases."""

from collections.abc import Mapping, Sequence
from typing import Any

from arl_jax.errors import check_at_least
from arl_jax.graders.calls import function_calls, gold_calls
from arl_jax.hosted.base import HostedEnv, Step, Task
from arl_jax.suite.calls import bfcl
from arl_jax.tools import BadCall, Reply, check_call, parse_calls, write_calls


class FunctionCalls(HostedEnv):
  """Call the right functions with the right arguments (BFCL).

  The functions are not run: the calls are compared with the accepted ones.

  Args:
    answers: The file of accepted calls, or its folder. By default, the folder
      `possible_answer` beside the task file.
    max_turns: The turn limit. Only a malformed call can be retried.
  """

  def __init__(self, answers: str = "", max_turns: int = 2) -> None:
    check_at_least(1, max_turns=max_turns)
    self.max_turns = max_turns
    self._answers = answers
    self._task: Task = {}

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    return bfcl.load(path, columns, self._answers)

  def prompt_of(self, task: Task) -> str:
    return task["prompt"].strip()

  def reset(self, task: Task, seed: int) -> str:
    self._task = task
    return f"Make all the tool calls for this request in one reply.\n\n{task['prompt']}"

  def tools(self) -> Sequence[Mapping[str, Any]]:
    return self._task.get("tools", ())

  def step(self, action: str) -> Step:
    return self._judge(action) or Step("Call a tool.", info={"valid": False})

  def expert(self) -> str:
    return write_calls(gold_calls(self._task["accepted"]))

  def _judge(self, action: str) -> Step | None:
    """Grades the tool calls in a reply. `None` if the reply has none."""
    tools = self.tools()
    reward = function_calls(action, self._task["accepted"], tools)
    try:
      calls = parse_calls(
        action, {x["function"]["name"]: x["function"]["parameters"] for x in tools}
      )
      # Some accepted calls break their own function's schema, and count all the same.
      for call in () if reward else calls:
        check_call(call, tools)
    except BadCall as error:
      reply = Reply.refusal(error)
      return Step(reply.text, info=reply.info)
    if not calls:
      return None
    reply = Reply("Correct." if reward else "Not correct.", len(calls))
    return Step(reply.text, reward, True, info=reply.info)
