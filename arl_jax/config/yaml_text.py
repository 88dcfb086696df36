"""Strict YAML: within limits, with no repeated key, and with text kept as typed."""

import re
from typing import Any

import yaml

from arl_jax.errors import UsageError

MAX_BYTES = 1_000_000
MAX_DEPTH = 16


class _Typed(yaml.SafeLoader):
  """Reads `1e-5` as a number, which YAML 1.1 does not."""


class _Writer(yaml.SafeDumper):
  """Quotes the text that `_Typed` would read as a number."""


for _kind in _Typed, _Writer:
  _kind.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"),
    "-+0123456789",
  )


def dump(document: Any) -> bytes:
  """YAML that `parse` reads back the same."""
  return yaml.dump(document, Dumper=_Writer, sort_keys=False, encoding="utf-8")


def parse(source: str | bytes, where: str) -> yaml.Node | None:
  """The tree of one document; `None` if it is empty. `where` names it in errors."""
  if len(source) > MAX_BYTES:
    raise UsageError(f"{where} is over {MAX_BYTES:,} bytes, the limit for a config.")
  try:
    depth = 0
    for event in yaml.parse(source, _Typed):
      depth += isinstance(event, yaml.CollectionStartEvent)
      depth -= isinstance(event, yaml.CollectionEndEvent)
      if depth > MAX_DEPTH:
        raise UsageError(f"{where} is nested more than {MAX_DEPTH} deep.")
      if isinstance(event, yaml.AliasEvent):
        raise UsageError(f"{where} has the alias *{event.anchor}. Write the value out.")
    return yaml.compose(source, _Typed)
  except yaml.MarkedYAMLError as error:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    raise UsageError(
      f"{where}, line {line}, is not YAML: {error.problem}. Write `key: value` lines, "
      "indented with spaces."
    ) from None
  except yaml.YAMLError:
    raise UsageError(f"{where} is not text. Save it as UTF-8.") from None


def entries(node: yaml.Node) -> dict[str, yaml.Node]:
  """A mapping's values by key."""
  if not isinstance(node, yaml.MappingNode):
    raise UsageError(f"Expected `key: value` entries on line {line_of(node)}.")
  found = {}
  for key, value in node.value:
    if not isinstance(key, yaml.ScalarNode):
      raise UsageError(f"The key on line {line_of(key)} must be a plain name.")
    if key.value in found:
      raise UsageError(
        f"{key.value!r} is given again on line {line_of(key)}. Keep one."
      )
    found[key.value] = value
  return found


def value(node: yaml.Node, *, typed: bool) -> Any:
  """Lists, dicts and scalars, which are strings as written unless `typed`."""
  if isinstance(node, yaml.MappingNode):
    return {key: value(item, typed=typed) for key, item in entries(node).items()}
  if isinstance(node, yaml.SequenceNode):
    return [value(item, typed=typed) for item in node.value]
  if typed and node.tag.rpartition(":")[2] in ("int", "float", "bool", "null"):
    try:
      return _Typed("").construct_object(node)
    except (ValueError, KeyError):
      raise UsageError(f"Line {line_of(node)} has a malformed value.") from None
  return node.value


def line_of(node: yaml.Node) -> int:
  """The line on which a node starts, from 1."""
  return node.start_mark.line + 1
