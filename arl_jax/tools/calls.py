"""A tool call, and how one is read from JSON."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from arl_jax.text.messages import FORM

MAX_DEPTH = 20
WRITE = f"Write {FORM}."

# Not strict, since models put raw newlines in strings of code.
_DECODER = json.JSONDecoder(strict=False)


class Call(NamedTuple):
  """A request to run the tool `name`."""

  name: str
  arguments: dict[str, Any]


class BadCall(Exception):
  """A call that cannot be run. The message is for the agent, and says what to fix."""


def decode(text: str, start: int) -> tuple[Any, int]:
  """The JSON value that begins at `start`, and where it ends."""
  too_deep = BadCall(f"The call is nested too deeply. Use at most {MAX_DEPTH} levels.")
  try:
    value, end = _DECODER.raw_decode(text, start)
    # Python reads NaN, 1e999 and half of a surrogate pair, which no tool can be sent.
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
  except RecursionError:
    raise too_deep from None
  except json.JSONDecodeError as error:
    raise BadCall(f"The call is not valid JSON ({error.msg}). {WRITE}") from None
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


def unwrapped(value: dict[str, Any]) -> dict[str, Any]:
  """OpenAI's form has the call under `function`."""
  return value["function"] if isinstance(value.get("function"), dict) else value


def as_call(value: Any) -> Call:
  """The call in a JSON object."""
  value = unwrapped(value) if isinstance(value, dict) else {}
  if not isinstance(name := value.get("name"), str):
    raise BadCall(f'The call has no "name". {WRITE}')
  key = "arguments" if "arguments" in value else "parameters"
  if key not in value and value.keys() - {"name", "type", "id"}:
    raise BadCall(f'The call has no "arguments". {WRITE}')
  arguments = value.get(key, {})
  if isinstance(arguments, str) and (inner := arguments.strip()).startswith("{"):
    decoded, end = decode(inner, 0)
    arguments = decoded if end == len(inner) else None
  if not isinstance(arguments, dict):
    raise BadCall(f'"arguments" must be an object. {WRITE}')
  return Call(name, arguments)
