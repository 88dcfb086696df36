"""Takes a chat template apart, so that a context can grow one turn at a time."""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from arl_jax.errors import UsageError
from arl_jax.text.vocabulary import Vocabulary

_FIRST, _REPLY, _SECOND = "ArlJaxFirst", "ArlJaxReply", "ArlJaxSecond"
# Some templates print today's date, which would keep a run from repeating.
_TODAY = datetime.date(2024, 7, 26)
_NOW = re.compile(r"""strftime_now\(\s*((["']).*?\2)\s*\)""")


class Chat:
  """The text that a chat template puts around messages.

  A context reads `head, message, close`, and then for every further turn
  `reply_lead, reply, end_of_turn, between, message, close`.

  Attributes:
    head: All that comes before the first message: system prompt and examples too.
    close: From the end of a user message to where the model starts writing.
    reply_lead: Spaces that the template puts before a reply, and the model must write.
    joint: The text from the end of a reply to the next message. The next three
      attributes are its parts.
    end_of_turn: The tokens that end a reply. The last is a stop token.
    between: The tokens from there to the next message.
    message_lead: Spaces before a later message, to be encoded with its first word.
    stop_ids: The tokens that end a reply when the model samples them.
  """

  def __init__(
    self,
    vocabulary: Vocabulary,
    *,
    system: str = "",
    examples: Sequence[Mapping[str, str]] = (),
    thinking: bool = False,
    stop_ids: Sequence[int] = (),
  ):
    """Renders the template around markers, and keeps what lies between them.

    Args:
      vocabulary: The vocabulary of a tokenizer that has a chat template.
      system: The system prompt; if empty, the template's own.
      examples: Exchanges shown before the task, each with `user` and `assistant`.
      thinking: Passed to templates that have an `enable_thinking` switch.
      stop_ids: The model's own stop tokens, beside the template's and tokenizer's.
    """
    self.vocabulary, self._thinking = vocabulary, thinking
    self._preamble = [{"role": "system", "content": system}] if system else []
    for example in examples:
      self._preamble += [
        {"role": role, "content": example[role]} for role in ("user", "assistant")
      ]
    for message in self._preamble:
      vocabulary.check_plain(message["content"], "the system prompt and examples")
    # Some templates for images print only content that is a list of parts.
    self._in_parts = False
    self._in_parts = _FIRST not in self.render([_FIRST])
    self.head, self.close = _around(self.render([_FIRST]), _FIRST)
    _, history = _around(self.render([_FIRST, _REPLY, _SECOND]), _FIRST)
    before_reply, after_reply = _around(history, _REPLY)
    gap = before_reply.removeprefix(self.close)
    self.reply_lead = gap if gap.isspace() else ""
    self.joint, _ = _around(after_reply, _SECOND)
    joint, self.message_lead = split_spaces(self.joint)
    ids = vocabulary.encode(joint, markup=True)
    if not ids or not self.close:
      raise UsageError(
        "The chat template does not mark where messages end. Use a tokenizer whose "
        "template does (--model.tokenizer)."
      )
    # A reply ends with the first special token after it, if only blanks come before.
    specials = (i for i, token in enumerate(ids) if token in vocabulary.special)
    count = 1 + next((i for i in specials if not vocabulary.decode(ids[:i]).strip()), 0)
    self.end_of_turn, self.between = ids[:count], ids[count:]
    stops = {self.end_of_turn[-1], vocabulary.tokenizer.eos_token_id, *stop_ids}
    self.stop_ids = sorted(i for i in stops if i is not None and i < vocabulary.size)

  def encode(
    self, asked: Sequence[str], replies: Sequence[Sequence[str]]
  ) -> tuple[list[int], list[list[range]]]:
    """A conversation's tokens as an episode would have them, and where its replies are.

    Args:
      asked: The user's messages.
      replies: The reply to each message, as steps to be joined by line breaks.

    Returns:
      The ids, and for each reply the places of its steps. A step includes the line
      break or the end of turn that follows it.
    """
    head, lead = split_spaces(self.head)
    ids, encode = self.vocabulary.encode_start(head), self.vocabulary.encode
    places: list[list[range]] = []
    for message, steps in zip(asked, replies, strict=True):
      ids += self.between if places else []
      ids += encode(lead + message) + encode(self.close, markup=True)
      places.append([])
      for i, step in enumerate(steps):
        start = len(ids)
        ids += encode(step if i else self.reply_lead + step)
        ids += encode("\n") if i + 1 < len(steps) else self.end_of_turn
        places[-1].append(range(start, len(ids)))
      lead = self.message_lead
    return ids, places

  def head_with(self, tools: Sequence[Any]) -> str:
    """`head`, with what the template says about tools of these schemas, if anything."""
    return _around(self.render([_FIRST], tools), _FIRST)[0]

  def around_tool_reply(self, tools: Sequence[Any]) -> tuple[str, str]:
    """`joint` and `close`, for a message that comes from a tool."""
    text = self.render([_FIRST, _REPLY, _SECOND], tools, last="tool")
    return _around(_around(text, _REPLY)[1], _SECOND)

  def render(
    self, contents: Sequence[str], tools: Sequence[Any] = (), last: str = "user"
  ) -> str:
    """The template's own text for messages that alternate, from user to `last`."""
    messages = [
      {"role": "assistant" if i % 2 else "user", "content": content}
      for i, content in enumerate(contents)
    ]
    messages[-1]["role"] = last
    conversation: list[Any] = self._preamble + messages
    if self._in_parts:
      conversation = [
        x | {"content": [{"type": "text", "text": x["content"]}]} for x in conversation
      ]
    tokenizer = self.vocabulary.tokenizer
    # The call is replaced in the source, as transformers passes no functions to it.
    source = _NOW.sub(lambda x: _TODAY.strftime(x[1]), tokenizer.get_chat_template())
    try:
      return tokenizer.apply_chat_template(
        conversation,
        tools=list(tools) or None,
        chat_template=source,
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=self._thinking,
      )
    except jinja2.TemplateError as error:
      raise UsageError(
        f"The chat template refuses the conversation: {error}. If it has no system "
        "role, leave --agent.system empty."
      ) from None


def split_spaces(text: str) -> tuple[str, str]:
  """Text and its trailing spaces, which belong to the next word's token."""
  stripped = text.rstrip(" ")
  return stripped, text[len(stripped) :]


def _around(text: str, marker: str) -> tuple[str, str]:
  if text.count(marker) != 1:
    raise UsageError(
      "The chat template does not show each message once, so it cannot hold a "
      "conversation. Use a tokenizer whose template does (--model.tokenizer)."
    )
  before, _, after = text.partition(marker)
  return before, after
