"""A function's schema as transformers writes it, which is what a served model sees.

Workers cannot afford to import transformers, which may bring PyTorch with it.
"""

import contextlib
import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

_SIMPLE: dict[Any, str] = {
  int: "integer",
  float: "number",
  str: "string",
  bool: "boolean",
  type(None): "null",
  list: "array",
  dict: "object",
}
_SECTION = re.compile(r"^\s*(Args|Returns|Raises):", re.MULTILINE)
_CHOICES = re.compile(r"\(choices:\s*(\[.*\])\)\s*$", re.IGNORECASE)


class Shown(dict[str, Any]):
  """Parameters for a prompt. `strict` is the function's schema by pydantic."""

  strict: Mapping[str, Any]


def strict(schema: Mapping[str, Any]) -> Mapping[str, Any]:
  """A tool's schema with all its constraints, which calls are checked against."""
  return getattr(schema.get("function", {}).get("parameters"), "strict", schema)


class _Unwritable(Exception):
  """A type that transformers does not write, such as a dataclass."""


def function(
  run: Callable[..., Any], docs: Mapping[str, str], strict: Any
) -> dict[str, Any] | None:
  """The schema's `function` part; `None` if transformers could give none either."""
  hints = typing.get_type_hints(run, include_extras=True)
  signature = inspect.signature(run).parameters
  try:
    properties = {x: _typed(hints[x]) | _described(docs.get(x, "")) for x in signature}
  except _Unwritable:
    return None
  parameters = Shown(type="object", properties=properties)
  parameters.strict = strict
  if required := [name for name, x in signature.items() if x.default is x.empty]:
    parameters["required"] = required
  description, *rest = map(str.strip, _SECTION.split(inspect.getdoc(run) or ""))
  returns = dict(zip(rest[::2], rest[1::2], strict=True)).get("Returns")
  schema = {"name": run.__name__, "description": description, "parameters": parameters}
  with contextlib.suppress(_Unwritable, KeyError):
    schema["return"] = _typed(hints["return"]) | (
      {"description": returns} if returns else {}
    )
  return schema


def _described(text: str) -> dict[str, Any]:
  with contextlib.suppress(ValueError):
    if found := _CHOICES.search(text):
      choices = [x.strip() if isinstance(x, str) else x for x in json.loads(found[1])]
      return {"enum": choices, "description": text[: found.start()].strip()}
  return {"description": text} if text else {}


def _typed(hint: Any) -> dict[str, Any]:
  origin, parts = typing.get_origin(hint), typing.get_args(hint)
  if origin is typing.Annotated and all(isinstance(x, str) for x in parts[1:]):
    return _typed(parts[0])
  if origin in (typing.Union, types.UnionType):
    each = [_typed(x) for x in parts if x is not type(None)]
    plain = all([*x] == ["type"] and isinstance(x["type"], str) for x in each)
    schema = _one_of(sorted(x["type"] for x in each)) if plain else {"anyOf": each}
    schema = each[0] if len(each) == 1 else schema
    return schema | ({"nullable": True} if len(each) < len(parts) else {})
  if origin is typing.Literal or isinstance(hint, enum.EnumType):
    values = [*parts] or [x.value for x in hint]
    return _one_of(_typed(type(x))["type"] for x in values) | {"enum": values}
  if hint is tuple:
    return {"type": "array"}
  if origin is tuple and len(parts) > 1 and ... not in parts:
    return {"type": "array", "prefixItems": [*map(_typed, parts)]}
  if hint is Any:
    return {}
  if (kind := _SIMPLE.get(origin or hint)) is None:
    raise _Unwritable
  key = "items" if kind == "array" else "additionalProperties"
  return {"type": kind} | ({key: _typed(parts[-1])} if parts else {})


def _one_of(kinds: Any) -> dict[str, Any]:
  names = [*dict.fromkeys(kinds)]
  return {"type": names if len(names) > 1 else names[0]}
