"""Turns records in TRL's dataset formats into conversations.

A prompt or a response is text or a list of messages. Text is taken as one message of
the user or of the assistant, since that is how the model is later asked.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from arl_jax._utils.strings import common_prefix
from arl_jax.data import chats, order, records
from arl_jax.data.chats import Messages
from arl_jax.data.records import Record
from arl_jax.errors import UsageError, located
from arl_jax.text.messages import Tools

_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class Conversation(NamedTuple):
  """A user's messages, and the replies to them.

  Attributes:
    system: The system prompt, or empty.
    asked: The user's messages, or the `Results` of tools.
    replies: The reply to each message, as one step, or as several steps on lines.
    first: The first reply that is trained on. Earlier replies are part of the prompt.
    labels: From 0 (bad) to 1 (good): one for all trained steps, or one for each.
    tools: The schemas that the model is shown.
    verbatim: Whether the replies are an expert's, with whatever thought they need.
  """

  system: str
  asked: tuple[str, ...]
  replies: tuple[tuple[str, ...], ...]
  first: int = 0
  labels: tuple[float, ...] = (1.0,)
  tools: Tools = ()
  verbatim: bool = False


class Example(NamedTuple):
  """A location for error messages, and a conversation or a chosen/rejected pair."""

  where: str
  conversations: tuple[Conversation, ...]


def read(path: str, loss: str) -> list[Example]:
  """The examples in a file, in the layout that the loss needs."""
  examples = []
  found: list[tuple[Conversation, ...]]
  for where, record in records.read(path):
    with located(where):
      if loss == "sft":
        found = [(_demonstration(record),)]
      elif loss == "process_reward_model":
        found = [(_stepwise(record),)]
      elif loss != "kto":
        found = [_pair(record)]
      elif "chosen" in record:
        good, bad = _pair(record)
        found = [(good,), (bad._replace(labels=(0.0,)),)]
      else:
        found = [(_unpaired(record),)]
      tools = chats.tools(record, [y for x in found[0] for y in _texts(x)])
    for each in found:
      examples.append(Example(where, tuple(x._replace(tools=tools) for x in each)))
  return examples


def prompts(path: str) -> list[str]:
  """The distinct prompts in a file. Each must be a single user message."""
  found = []
  for where, record in records.read(path):
    with located(where):
      messages = chats.messages(chats.field(record, "prompt", "prompt"), "user")
      if [role for role, _ in messages] != ["user"]:
        raise UsageError(
          "A prompt must be one message of the user. Give a system prompt in "
          "--agent.system."
        )
    found.append(messages[0][1])
  return list(dict.fromkeys(found))


def split(
  examples: Sequence[Example], test_share: float
) -> tuple[list[Example], list[Example]]:
  """Training and held-out examples, by a hash of the prompt.

  If that leaves a side empty, as when all have one prompt, the whole text decides.
  """

  def prompt(x: Conversation) -> list[str]:
    return _texts(x)[: 2 * x.first + 2]

  for decides in prompt, _texts:
    sides: tuple[list[Example], list[Example]] = [], []
    for example in examples:
      said = sorted({"\0".join(decides(x)) for x in example.conversations})
      sides[order.digest("\1".join(said)) < test_share * 2**32].append(example)
    if all(sides):
      break
  return sides


def texts(examples: Iterable[Example]) -> Iterator[str]:
  """The text of every message in the examples, in order."""
  return (y for example in examples for x in example.conversations for y in _texts(x))


def _texts(conversation: Conversation) -> list[str]:
  turns = zip(conversation.asked, conversation.replies, strict=True)
  return [conversation.system, *(x for asked, steps in turns for x in (asked, *steps))]


def _demonstration(record: Record) -> Conversation:
  if "messages" in record:
    return _conversation([], chats.messages(record["messages"], None))
  needs = "messages, or prompt and completion"
  prompt, completion = (chats.field(record, x, needs) for x in ("prompt", "completion"))
  return _conversation(
    chats.messages(prompt, "user"), chats.messages(completion, "assistant")
  )


def _pair(record: Record) -> tuple[Conversation, Conversation]:
  needs = "chosen and rejected, with or without a prompt"
  sides = [chats.field(record, name, needs) for name in ("chosen", "rejected")]
  if "prompt" not in record and all(isinstance(side, str) for side in sides):
    # The prompt is what the two begin with, up to the last blank in that.
    start = re.findall(r"(?s).*\s|", common_prefix(sides))[0]
    sides = [side.removeprefix(start) for side in sides]
    record = record | ({"prompt": start} if start else {})
  chosen, rejected = (chats.messages(side, "assistant") for side in sides)
  if chosen[0][0] == "assistant":
    prompt = chats.messages(chats.field(record, "prompt", needs), "user")
  else:
    # Each is a whole conversation. A reply that they share is part of the prompt.
    prompt = common_prefix([chosen[:-1], rejected[:-1]])
    chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
  return _conversation(prompt, chosen), _conversation(prompt, rejected)


def _unpaired(record: Record) -> Conversation:
  label = _label(chats.field(record, "label", "prompt, completion and label"))
  if label not in (0, 1):
    raise UsageError(f"kto needs a label of true or false, not {label}.")
  return _demonstration(record)._replace(labels=(label,))


def _stepwise(record: Record) -> Conversation:
  needs = "prompt, completions and labels, or messages and labels"
  labels = chats.field(record, "labels", needs)
  if "messages" in record:
    conversation = _demonstration(record)
  else:
    prompt, steps = (chats.field(record, x, needs) for x in ("prompt", "completions"))
    if not isinstance(steps, list) or not steps:
      raise UsageError("completions must be a list of steps.")
    steps = tuple(map(chats.text, steps))
    conversation = _conversation(chats.messages(prompt, "user"), [("assistant", "")])
    conversation = conversation._replace(replies=(*conversation.replies[:-1], steps))
  count = sum(map(len, conversation.replies[conversation.first :]))
  if not isinstance(labels, list) or len(labels) != count:
    raise UsageError(f"labels must be a list of {count}, one for each step or reply.")
  return conversation._replace(labels=tuple(map(_label, labels)))


def _conversation(prompt: Messages, response: Messages) -> Conversation:
  messages, system = prompt + response, ""
  if messages[0][0] == "system":
    (_, system), *messages = messages
  for i, (role, _) in enumerate(messages):
    if role != (expected := "assistant" if i % 2 else "user"):
      raise UsageError(
        f"A message has the role {role!r} where {expected!r} is expected. After any "
        "system prompt, the user or tools take turns with the assistant."
      )
  first = sum(role == "assistant" for role, _ in prompt)
  replies = tuple((text,) for _, text in messages[1::2])
  if first >= len(replies):
    raise UsageError("There is no reply of the assistant to learn from. Add one.")
  asked = tuple(text for _, text in messages[::2][: len(replies)])
  return Conversation(system, asked, replies, first)


def _label(value: Any) -> float:
  try:
    label = float(_TRUTH.get(str(value).strip().lower(), value))
  except (TypeError, ValueError):
    label = -1
  if not 0 <= label <= 1:
    raise UsageError(f"A label is true, false or from 0 to 1, not {str(value)[:30]!r}.")
  return label
