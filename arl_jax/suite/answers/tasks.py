"""The general environment: a file of tasks, some tools and a grader."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from arl_jax.errors import InfrastructureError, UsageError, check_at_least
from arl_jax.graders.maths import canonical
from arl_jax.hosted.base import HostedEnv, Step, Task, column
from arl_jax.suite.answers.grading import Grader
from arl_jax.tools import Toolbox


class Tasks(HostedEnv):
  """Your own task file, tools and grader.

  The agent may call tools in every turn. A reply without a tool call is its answer.

  Args:
    tools: Functions as `module:function`, in a list or with commas between them.
    mcp: MCP servers, each a command or a URL.
    grader: The reward function: a name in `arl_jax.graders`, or a `module:function` of
      `(response, answer)`. A parameter `task` gets the task, and `question` its prompt.
    grader_options: More arguments for the grader, such as a judge's `model`.
    instructions: Text that goes before each prompt.
    max_turns: The turn limit, including the final answer.
    max_reply: The limit, in characters, on all tool results of one turn together.
    mcp_timeout: The seconds that an MCP server has for a call.
    labelled: Whether each task must have an answer. Unlabelled tasks score 0.
  """

  def __init__(
    self,
    tools: list[str | Callable[..., Any]] | str | Callable[..., Any] = "",
    mcp: list[str] | str = "",
    grader: str | Callable[..., float] = "exact_match",
    grader_options: dict[str, Any] | None = None,
    instructions: str = "When you know the answer, reply with the answer alone.",
    max_turns: int = 6,
    max_reply: int = 1000,
    mcp_timeout: float = 20.0,
    labelled: bool = True,
  ) -> None:
    check_at_least(1, max_turns=max_turns)
    self.max_turns = max_turns
    if isinstance(tools, str):
      tools = [x.strip() for x in tools.split(",") if x.strip()]
    self._toolbox = Toolbox(
      _listed(tools), _listed(mcp), max_reply=max_reply, mcp_timeout=mcp_timeout
    )
    self._grader = Grader(grader, grader_options or {})
    self._instructions, self._labelled = instructions, labelled
    self._task: Task = {}
    if tools:
      self.worker_imports = [*self.worker_imports, "pydantic.main", "jsonschema"]

  @property
  def shares_process(self) -> bool:
    return self._toolbox.is_async

  def prompt_of(self, task: Task) -> str:
    return f"{self._instructions}\n\n{task['prompt']}".strip()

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
    needed = self._labelled and self._grader.needs_answer
    answer = column(row, "answer") if needed else row.get("answer")
    return {**row, "prompt": prompt, "answer": answer}

  def reset(self, task: Task, seed: int) -> str:
    self._task, self._turn = task, 0
    self.tools()  # Starts the MCP servers now, outside the step timeout.
    return self.prompt_of(task)

  def tools(self) -> Sequence[Mapping[str, Any]]:
    return self._toolbox.schemas()

  def step(self, action: str) -> Step:
    self._turn += 1
    reply = self._toolbox.run(action)
    # An answer such as `[]` looks like a bad call, and must still be possible to give.
    if reply and (reply.calls or action.strip() != self._task.get("answer")):
      return Step(reply.text, info=reply.info)
    is_unknown = self._grader.needs_answer and self._task.get("answer") in (None, "")
    reward = 0.0 if is_unknown else self._grader(action, self._task)
    given = canonical(action) if self._grader.built_in == "math_answer" else action
    verdict = "Correct." if reward >= 1 else "Not correct."
    return Step(verdict, reward, True, info={"answer": given})

  def expert(self) -> str:
    answer = self._task.get("answer")
    grader = self._grader.built_in
    # For these two graders, the column holds the criteria and not a reply.
    if answer in (None, "", []) or grader in ("python_tests", "function_calls"):
      return super().expert()
    return str(answer[0] if grader and isinstance(answer, list) else answer)

  def close(self) -> None:
    self._toolbox.close()


def _listed(value: Any) -> list[Any]:
  if isinstance(value, list | tuple):
    return list(value)
  return [value] if value else []
