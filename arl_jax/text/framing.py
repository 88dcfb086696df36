"""Turns a hosted environment's text into tokens, inside the chat template's framing."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from arl_jax.errors import UsageError
from arl_jax.text.chat import Chat, split_spaces

Tools = Sequence[Mapping[str, Any]]

_CUT = "\n[...]\n"
_FEWEST = 8  # A message is not truncated to fit into fewer tokens than this.
_CHARACTERS_PER_TOKEN = 32  # An upper bound, so that a huge text is not tokenized.
_HOW_TO_CALL = (
  'Call one as <tool_call>{"name": NAME, "arguments": {...}}</tool_call>\n\n'
)


class _Frame(NamedTuple):
  """What lies around a message: tokens, then text that is encoded with it."""

  before: list[int]
  lead: str
  after: list[int]


class Framing:
  """Encodes each message once. Special tokens in a message stay text."""

  def __init__(self, chat: Chat, note: str, most_tokens: int):
    """`note` begins the first message. Later messages get about `most_tokens`."""
    self._chat, self._encode, self._most = chat, chat.vocabulary.encode, most_tokens
    self._note = note and note + "\n"
    self._frames = functools.lru_cache(256)(self._frames_for)

  def first(self, text: str, tools: Tools, image: Sequence[int] = ()) -> list[int]:
    """The prompt, up to where the model generates. An image's ids follow the text."""
    frame = self._frames(json.dumps(tools))[0]
    ids = self._encode(frame.lead + self._note + text)
    return [*frame.before, *ids, *image, *frame.after]

  @functools.cached_property
  def bare(self) -> list[int]:
    """The prompt with no text and no tools."""
    return self.first("", ())

  def later(
    self,
    text: str,
    tools: Tools,
    from_tool: bool,
    room: int = 0,
    image: Sequence[int] = (),
  ) -> list[int]:
    """The tokens between two replies: an observation in its chat framing.

    The message is truncated in the middle to `most_tokens`, and if possible to `room`.
    """
    frame = self._frames(json.dumps(tools))[2 if from_tool else 1]
    room -= len(frame.before + frame.after)
    most = self._most
    if (fitting := room - len(self._encode(_CUT))) >= _FEWEST:
      most = min(most, fitting)
    reach, half = most * _CHARACTERS_PER_TOKEN // 2, most // 2
    too_long = len(text) > 2 * reach
    text = text[:reach] + text[-reach:] if too_long else text
    ids = self._encode(frame.lead + text)
    if too_long or len(ids) > most:
      half = min(half, len(ids) // 2)
      ids = ids[:half] + self._encode(_CUT) + ids[-half:]
    return [*frame.before, *ids, *image, *frame.after]

  def reply(self, text: str) -> list[int]:
    """A reply's canonical tokens, with the end of the turn."""
    return self._encode(self._chat.reply_lead + text) + self._chat.end_of_turn

  def _frames_for(self, schemas: str) -> tuple[_Frame, _Frame, _Frame]:
    """The frames of the first message, a later user message, and a tool message."""
    chat, tools, words = self._chat, json.loads(schemas), self._chat.vocabulary
    close = words.encode(chat.close, markup=True)
    user = tool = _Frame(chat.between, chat.message_lead, close)
    head, described = chat.head_with(tools) if tools else chat.head, ""
    if tools and head == chat.head:  # The template knows no tools.
      lines = [json.dumps(x.get("function", x), ensure_ascii=False) for x in tools]
      described = "\n".join(["You have these tools:", *lines, _HOW_TO_CALL])
    elif tools:
      words.check_plain(schemas, "the tools' descriptions")
      joint, after = chat.around_tool_reply(tools)
      joint, lead = split_spaces(joint)
      ids = words.encode(joint, markup=True)
      if ids[: len(chat.end_of_turn)] != chat.end_of_turn:
        raise UsageError(
          "The chat template ends a reply differently before a tool's message than "
          "before a user's. Use another tokenizer (--model.tokenizer)."
        )
      between = ids[len(chat.end_of_turn) :]
      tool = _Frame(between, lead, words.encode(after, markup=True))
    head, lead = split_spaces(head)
    return _Frame(words.encode_start(head), lead + described, close), user, tool
