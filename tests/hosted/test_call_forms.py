"""Calls in each model's form, and schemas as transformers writes them."""

import enum
import random
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

from arl_jax import tools
from arl_jax.tools import BadCall, Call, parse_calls

KINDS = {"a": "string", "n": "integer", "on": "boolean", "more": "object"}
SCHEMAS = {"f": {"properties": {x: {"type": y} for x, y in KINDS.items()}}, "m.g": {}}
XML = "<tool_call>\n<function=f>\n%s</function>\n</tool_call>"


def xml(**arguments):
  return XML % "".join(
    f"<parameter={x}>\n{y}\n</parameter>\n" for x, y in arguments.items()
  )


READ = [
  (xml(a="12", n="12", on="True"), [("f", {"a": "12", "n": 12, "on": True})]),
  (
    xml(a="  x\n\n", more='{"k": [null]}'),
    [("f", {"a": "  x\n\n", "more": {"k": [None]}})],
  ),
  ("Let me.\n\n" + xml() + "\n" + xml(n="two"), [("f", {}), ("f", {"n": "two"})]),
  (
    xml(a='{"name": "g", "arguments": {}}'),
    [("f", {"a": '{"name": "g", "arguments": {}}'})],
  ),
  (tools.write_calls([Call("f", {"a": xml()})]), [("f", {"a": xml()})]),
  ('<|python_tag|>{"name": "f", "parameters": {"n": 1}}', [("f", {"n": 1})]),
  ('<function=f>{"n": 1}</function>', [("f", {"n": 1})]),
  ('[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "abcdefghi"}]', [("f", {})]),
  (
    '[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]m.g[ARGS]{}',
    [("f", {"n": 1}), ("m.g", {})],
  ),
  (
    "[f(a='x', on=true), m.g(n=(-1, 2.5))]",
    [("f", {"a": "x", "on": True}), ("m.g", {"n": [-1, 2.5]})],
  ),
  ("So.<|tool_call_start|>[h()]<|tool_call_end|>", [("h", {})]),
  ("[max(1, 2)]", []),
]


@pytest.mark.parametrize(("text", "calls"), READ)
def test_each_form_is_read(text, calls):
  assert parse_calls(text, SCHEMAS) == calls


@pytest.mark.parametrize(
  "text",
  [
    XML % "<parameter=a>\nx\n",
    XML % "stray",
    XML % ("<parameter=a>x</parameter>" * 2),
    "<function=f",
    "[TOOL_CALLS]f[ARGS]{",
    "[TOOL_CALLS]",
    "[f(1)]",
    "[f(a=__import__('os').getpid())]",
    "[f(**{'a': 1})]",
    "[f(a={1, 2})]",
    "[f(n=1e999)]",
    "[f(a=1)] + 1",
    "[f(a=" + "[" * 9000 + "]" * 9000 + ")]",
    "[" + "f()," * 17 + "]",
  ],
  ids=lambda x: x[:40],
)
def test_a_malformed_call_is_refused(text):
  with pytest.raises(BadCall):
    parse_calls(text, SCHEMAS)


def test_damaged_calls_are_read_or_refused_but_never_raise_otherwise():
  rng, refused = random.Random(0), 0
  for _ in range(3000):
    first, second = (rng.choice(READ)[0] for _ in range(2))
    text = first[: rng.randrange(len(first))] + second[rng.randrange(len(second)) :]
    try:
      assert all(isinstance(x.arguments, dict) for x in parse_calls(text, SCHEMAS))
    except BadCall:
      refused += 1
  assert 500 < refused < 2900


class Colour(enum.Enum):
  RED = "red"
  BLUE = "blue"


@pytest.mark.parametrize(
  "hint",
  [
    *(int, float, str, bool, list, dict, Colour, Literal["a", 1], tuple[int, str]),
    *(list[list[int]], dict[str, float], int | None, str | int, list[int] | str | None),
    dict[str, Any],
  ],
)
def test_k8_a_schema_is_the_one_that_transformers_writes(hint):
  def look(first: hint, unit: str = "c") -> hint:
    """Looks a thing up.

    It has a second
    paragraph.

    Args:
      first: What to look up, in
        two lines.
      unit: Which unit. (choices: ["c", "f"])

    Returns:
      What was found.
    """

  assert repr(tools.tool(look).schema) == repr(get_json_schema(look))


def test_calls_are_still_checked_against_the_whole_schema():
  def count(n: int | None = 1) -> int:
    """Counts."""

  schemas = [tools.tool(count).schema]
  tools.check_call(Call("count", {"n": None}), schemas)
  with pytest.raises(BadCall, match="It takes n"):
    tools.check_call(Call("count", {"m": 1}), schemas)
