"""Matches function calls by the rules of the Berkeley Function Calling Leaderboard."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from arl_jax.tools import BadCall, Call, parse_calls

Accepted = Sequence[Mapping[str, Mapping[str, Sequence[Any]]]]
_NORMALIZE = str.maketrans("'", '"', " ,./-_*^")


def function_calls(
  response: str, accepted: Accepted | str, tools: Sequence[Mapping[str, Any]] = ()
) -> float:
  """1 if a response makes exactly the accepted calls, in any order; else 0.

  >>> call = '{"name": "weather", "arguments": {"city": "new york"}}'
  >>> function_calls(call, [{"weather": {"city": ["New York"], "days": ["", 1]}}])
  1.0

  Args:
    response: What the model wrote.
    accepted: For each call, `{name: {argument: [accepted values]}}`, where `""` lets
      the argument be left out. It may be given as JSON text.
    tools: The tool schemas, as a chat template takes them. They say which arguments
      are required, and where 5.0 may stand for 5.
  """
  wanted = json.loads(accepted) if isinstance(accepted, str) else accepted
  schemas = {x["function"]["name"]: x["function"]["parameters"] for x in tools}
  try:
    calls = parse_calls(response, {name: {} for x in wanted for name in x} | schemas)
  except BadCall:
    return 0.0
  if len(calls) != len(wanted):
    return 0.0
  fits = [
    [i for i, x in enumerate(wanted) if _fits(call, x, schemas.get(call.name, {}))]
    for call in calls
  ]
  return float(_all_paired(fits))


def gold_calls(accepted: Accepted) -> list[Call]:
  """The calls that take the first accepted value of each argument."""
  return [Call(name, _first(x)) for call in accepted for name, x in call.items()]


def _first(value: Any) -> Any:
  if isinstance(value, list):
    return [_first(x) for x in value]
  if not isinstance(value, Mapping):
    return value
  first = {}
  for key, choices in value.items():
    absent = ("", None) if "" in _choices(choices) else ()
    if given := [x for x in _choices(choices) if x not in absent]:
      first[key] = _first(given[0])
  return first


def _choices(value: Any) -> list[Any]:
  return value if isinstance(value, list) else [value]


def _fits(call: Call, wanted: Mapping[str, Any], schema: Mapping[str, Any]) -> bool:
  return (
    call.name in wanted
    and all(name in call.arguments for name in schema.get("required", ()))
    and _equal(call.arguments, wanted[call.name], schema)
  )


def _equal(value: Any, wanted: Any, schema: Mapping[str, Any]) -> bool:
  kind = schema.get("type")
  if isinstance(wanted, Mapping):
    inner = schema.get("properties", {})
    return (
      isinstance(value, dict)
      and value.keys() <= wanted.keys()
      and all(
        any(_equal(value[key], x, inner.get(key, {})) for x in _choices(choices))
        if key in value
        else "" in _choices(choices)
        for key, choices in wanted.items()
      )
    )
  if isinstance(wanted, list):
    items = schema.get("items", {})
    return (
      isinstance(value, list)
      and len(value) == len(wanted)
      and all(_equal(x, y, items) for x, y in zip(value, wanted, strict=True))
    )
  if wanted == "" and kind not in (None, "string"):
    return kind == "array" and value == []
  if isinstance(wanted, str):
    return isinstance(value, str) and _normalized(value) == _normalized(wanted)
  if type(value) is float and type(wanted) is int and kind != "number":
    return False
  return isinstance(value, bool) == isinstance(wanted, bool) and value == wanted


def _normalized(text: str) -> str:
  return text.translate(_NORMALIZE).lower()


def _all_paired(fits: Sequence[Sequence[int]]) -> bool:
  """Whether calls and accepted calls match one to one (bipartite matching)."""
  owner: dict[int, int] = {}

  def place(call: int, tried: set[int]) -> bool:
    for i in fits[call]:
      if i not in tried:
        tried.add(i)
        if i not in owner or place(owner[i], tried):
          owner[i] = call
          return True
    return False

  return all(place(call, set()) for call in range(len(fits)))
