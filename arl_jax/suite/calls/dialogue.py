"""Ask a simulated user for what a request leaves out, and then call a tool."""

import collections
import logging
from collections.abc import Mapping, Sequence

from arl_jax import consult
from arl_jax._utils.strings import truncate_middle
from arl_jax.errors import UsageError, check_at_least
from arl_jax.hosted.base import Step, Task
from arl_jax.suite.calls import withholding
from arl_jax.suite.calls.function_calls import FunctionCalls

_RULES = (
  f"The user left out a detail, marked {withholding.BLANK}. Ask for it by name. When "
  "you have been told it, call the tool."
)
_ROLE = (
  "You are a user talking to an assistant. Your request is: {request}\n"
  "The assistant has not been told the {name}, which is {value}. Answer its question "
  "in one short sentence. Tell it only what it asks for."
)
_MAX_MESSAGE = 400


class Dialogue(FunctionCalls):
  """Ask the user for a detail that the request leaves out, then call a tool.

  Args:
    user_model: The model that simulates the user: a name, a folder, or an
      OpenAI-compatible endpoint. By default the user is scripted.
    answers: As for `FunctionCalls`.
    max_turns: The turn limit, including the tool call.
  """

  def __init__(
    self, user_model: str = "", answers: str = "", max_turns: int = 4
  ) -> None:
    check_at_least(2, max_turns=max_turns)
    super().__init__(answers, max_turns)
    self._user_model = user_model

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    tasks, reasons = [], collections.Counter[str]()
    for case in super().load(path, columns):
      try:
        tasks.append(withholding.withhold(case))
      except withholding.Unusable as reason:
        reasons[str(reason)] += 1
    why = "; ".join(f"{n} where {reason}" for reason, n in reasons.most_common())
    if not tasks:
      raise UsageError(
        f"No case in {path} has an argument to withhold: {why}. Use BFCL's simple or "
        "multiple category."
      )
    if reasons:
      logging.getLogger(__name__).warning(
        "%s: using %d cases, and leaving out %s.", path, len(tasks), why
      )
    return tasks

  def identity(self, task: Task) -> str:
    return task["request"]

  def reset(self, task: Task, seed: int) -> str:
    self._task, self._seed, self._asked = task, seed, False
    self._name = task["withheld"].replace("_", " ")
    role = _ROLE.format(request=task["request"], name=self._name, value=task["value"])
    self._messages = [{"role": "system", "content": role}]
    return f"{_RULES}\n\n{task['prompt']}"

  def step(self, action: str) -> Step:
    if step := self._judge(action):
      if step.terminated and not self._asked:
        return step._replace(text="You did not ask for the missing detail.", reward=0.0)
      return step
    if not action.strip():
      return Step("Ask me a question, or call the tool.", info={"valid": False})
    question, task = truncate_middle(action.strip(), _MAX_MESSAGE), self._task
    # The request often has the argument's name, and repeating it is not asking.
    own_words = action.replace(task["prompt"], "")[:_MAX_MESSAGE]
    on_topic = withholding.asks_for(own_words, task["withheld"], task["parameters"])
    if self._user_model:
      text = self._consult(question)
      (accepted,) = task["accepted"][0].values()
      on_topic = on_topic or bool(
        withholding.mentions(text, accepted[task["withheld"]])
      )
    elif on_topic:
      text = f"The {self._name} is {task['value']}."
    else:
      text = "That is not what I left out. Ask for the missing detail by name."
    self._asked |= on_topic
    return Step(text)

  def expert(self) -> str:
    return super().expert() if self._asked else f"What is the {self._name}?"

  def _consult(self, question: str) -> str:
    # The model that plays the user is the assistant of its own conversation.
    messages = [*self._messages, {"role": "user", "content": question}]
    text = consult.complete(self._user_model, messages, max_tokens=48, seed=self._seed)
    text = truncate_middle(text.strip(), _MAX_MESSAGE) or "..."
    self._messages = [*messages, {"role": "assistant", "content": text}]
    return text
