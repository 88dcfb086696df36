"""Parses tool calls from a model's text, and formats them."""

import json
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

MAX_CHARACTERS = 32_768
MAX_DEPTH = 20
MAX_CALLS = 16

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
FORM = f'Write {_OPEN}{{"name": "TOOL", "arguments": {{...}}}}{_CLOSE}.'
_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
_FENCE = re.compile(r"\s*(?:```(?:json)?\s*)?")
_BARE = re.compile(r"""\{\s*["'](?:name|arguments|parameters|type|function)["']\s*:""")
_ARGUMENTS = re.compile(r"""["'](?:arguments|parameters)["']""")
# Not strict, since models put raw newlines in strings of code.
_DECODER = json.JSONDecoder(strict=False)


class Call(NamedTuple):
  """A request to run the tool `name`."""

  name: str
  arguments: dict[str, Any]


class BadCall(Exception):
  """A call that cannot be run. The message is for the agent, and says what to fix."""


def parse_calls(text: str, names: Container[str] = ()) -> list[Call]:
  """The tool calls in a reply, in order. Empty if the reply attempts no call.

  >>> parse_calls('<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>')
  [Call(name='add', arguments={'a': 1})]
  >>> parse_calls("It is 3.")
  []

  Args:
    text: What the model wrote.
    names: The available tools. Outside tags, an object with a name and no arguments is
      a call only if it names one of these.

  Raises:
    BadCall: If any call is malformed, or exceeds a limit.
  """
  if thought := _THOUGHT.match(text):
    text = text[thought.end() :]
  text = text.strip()
  if text in ("[]", "{}", "null"):
    raise BadCall(f"That call is empty. {FORM}")
  if _OPEN not in text and not _BARE.search(text):
    return []
  if len(text) > MAX_CHARACTERS:
    raise BadCall(f"The reply is too long. Keep it under {MAX_CHARACTERS} characters.")
  values = list(_tagged(text) if _OPEN in text else _bare(text, names))
  if len(values) > MAX_CALLS:
    raise BadCall(f"There are too many calls. Make at most {MAX_CALLS} at once.")
  return [_call(value) for value in values]


def write_calls(calls: Iterable[Call]) -> str:
  """The calls as a model writes them, in `<tool_call>` tags."""
  return "\n".join(
    f"{_OPEN}\n{json.dumps(call._asdict(), ensure_ascii=False)}\n{_CLOSE}"
    for call in calls
  )


def _tagged(text: str) -> Iterator[Any]:
  # The JSON says where a call ends, so that a string may hold the closing tag.
  end = 0
  while (start := text.find(_OPEN, end)) >= 0:
    value, end = _decode(text, _past_fence(text, start + len(_OPEN)))
    end = _past_fence(text, end)
    if end < len(text) and not text.startswith((_CLOSE, _OPEN), end):
      raise BadCall(f"There is more text after the call's JSON. {FORM}")
    yield from value if isinstance(value, list) and value else [value]


def _bare(text: str, names: Container[str]) -> Iterator[Any]:
  end = 0
  while found := _BARE.search(text, end):
    try:
      value, end = _decode(text, found.start())
    except BadCall:
      if found.start() == 0 or _ARGUMENTS.search(text, found.start()):
        raise
      return
    value = _unwrapped(value)
    name = value.get("name")
    if "arguments" in value or (
      isinstance(name, str) and ("parameters" in value or name in names)
    ):
      yield value


def _past_fence(text: str, start: int) -> int:
  found = _FENCE.match(text, start)
  return found.end() if found else start


def _decode(text: str, start: int) -> tuple[Any, int]:
  too_deep = BadCall(f"The call is nested too deeply. Use at most {MAX_DEPTH} levels.")
  try:
    value, end = _DECODER.raw_decode(text, start)
    # Python reads NaN, 1e999 and half of a surrogate pair, which no tool can be sent.
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
  except RecursionError:
    raise too_deep from None
  except json.JSONDecodeError as error:
    raise BadCall(f"The call is not valid JSON ({error.msg}). {FORM}") from None
  except ValueError:
    raise BadCall("Use finite numbers and valid characters in the call.") from None
  level = [value]
  for _ in range(MAX_DEPTH):
    level = [inner for outer in level for inner in _children(outer)]
  if level:
    raise too_deep
  return value, end


def _children(value: Any) -> Iterable[Any]:
  if isinstance(value, dict):
    return value.values()
  return value if isinstance(value, list) else ()


def _unwrapped(value: dict[str, Any]) -> dict[str, Any]:
  """OpenAI's form has the call under `function`."""
  return value["function"] if isinstance(value.get("function"), dict) else value


def _call(value: Any) -> Call:
  value = _unwrapped(value) if isinstance(value, dict) else {}
  if not isinstance(name := value.get("name"), str):
    raise BadCall(f'The call has no "name". {FORM}')
  key = "arguments" if "arguments" in value else "parameters"
  if key not in value and value.keys() - {"name", "type", "id"}:
    raise BadCall(f'The call has no "arguments". {FORM}')
  arguments = value.get(key, {})
  if isinstance(arguments, str) and (inner := arguments.strip()).startswith("{"):
    decoded, end = _decode(inner, 0)
    arguments = decoded if end == len(inner) else None
  if not isinstance(arguments, dict):
    raise BadCall(f'"arguments" must be an object. {FORM}')
  return Call(name, arguments)
