"""Tools: their schemas, the parser of calls, and MCP servers."""

import asyncio
import dataclasses
import json
import os
import pathlib
import random
import shlex
import socket
import subprocess
import sys
import time
from typing import Annotated, Literal

import pydantic
import pytest

from arl_jax._utils import event_loop
from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.tools import (
  BadCall,
  Call,
  Tool,
  Toolbox,
  parse_calls,
  parsing,
  tool,
  write_calls,
)

SERVER = [sys.executable, str(pathlib.Path(__file__).with_name("mcp_server.py"))]
ADD = '{"name": "add", "arguments": {"a": 1, "b": 2}}'


def call(name, /, **arguments):
  return write_calls([Call(name, arguments)])


@pytest.fixture
def ran():
  return []


@pytest.fixture
def box(ran):
  def add(a: int, b: int = 0) -> int:
    """Adds two numbers.

    Args:
      a: The first
        number.
      b: The second.
    """
    ran.append((a, b))
    return a + b

  return Toolbox([add])


def test_a_schema_comes_from_the_types_and_the_docstring(box):
  parameters = {
    "type": "object",
    "properties": {
      "a": {"type": "integer", "description": "The first number."},
      "b": {"type": "integer", "description": "The second."},
    },
    "required": ["a"],
  }
  add = {"name": "add", "description": "Adds two numbers.", "parameters": parameters}
  add["return"] = {"type": "integer"}
  assert box.schemas() == [{"type": "function", "function": add}]


@dataclasses.dataclass
class Point:
  x: float
  y: float


def test_arguments_arrive_as_the_types_that_were_asked_for():
  def move(
    json: Point,
    schema: Literal["up", "down"],
    *,
    by: Annotated[int, pydantic.Field(gt=0)] = 1,
    tags: tuple[str, ...] | None = None,
  ):
    """Moves a point."""
    return {"to": Point(json.x, json.y + by), "tags": repr(tags), "way": schema}

  box, point = Toolbox([move]), {"x": 1, "y": 2}
  reply = box.run(call("move", json=point, schema="up", tags=["a"]))
  assert json.loads(reply.text) == {
    "to": {"x": 1, "y": 3},
    "tags": "('a',)",
    "way": "up",
  }
  assert "['up', 'down']" in box.run(call("move", json=point, schema="left")).text
  assert "Bad by" in box.run(call("move", json=point, schema="up", by=0)).text
  assert "json.x" in box.run(call("move", json={"x": "1", "y": 2}, schema="up")).text


def test_async_tools_share_one_loop():
  loops = []

  async def pause() -> str:
    """Waits."""
    await asyncio.sleep(0)
    loops.append(asyncio.get_running_loop())
    return "Done."

  box = Toolbox([pause])
  assert [box.run('{"name": "pause"}').text for _ in range(2)] == ["Done."] * 2
  box.close()
  assert loops[0] is loops[1]

  async def nested():
    return box.run('{"name": "pause"}')

  with pytest.raises(UsageError, match=r"asyncio\.to_thread"):
    event_loop.wait(nested())


def undocumented(a: int):
  return a


def untyped(a):
  """Has no type."""


def starred(*a: int):
  """Has no names."""


def opaque(a: socket.socket):
  """Has no JSON."""


@pytest.mark.parametrize(
  ("function", "message"),
  [
    (undocumented, "needs a docstring"),
    (untyped, "needs a type for a"),
    (starred, "plain name"),
    (opaque, "JSON cannot represent"),
    (3, "must be a function"),
  ],
)
def test_a_function_that_cannot_be_a_tool_is_refused(function, message):
  with pytest.raises(UsageError, match=message):
    tool(function)


@pytest.mark.parametrize(
  ("text", "count"),
  [
    (f"<tool_call>{ADD}</tool_call>", 1),
    (f"Let me see.\n<tool_call>\n{ADD}\n</tool_call>\n<tool_call>{ADD}", 2),
    (f"<tool_call>\n```json\n{ADD}\n```\n</tool_call>", 1),
    (f"<tool_call>[{ADD}, {ADD}]</tool_call>", 2),
    (ADD, 1),
    (f"I will call:\n```json\n{ADD}\n```", 1),
    (f"[TOOL_CALLS] [{ADD}, {ADD}]", 2),
    ("<|python_tag|>" + f"{ADD}; {ADD}".replace("arguments", "parameters"), 2),
    (json.dumps({"name": "add", "arguments": '{"a": 1, "b": 2}'}), 1),
    (f'{{"type": "function", "function": {ADD}}}', 1),
    (f"<think>Not <tool_call>{{</think>{ADD}", 1),
  ],
)
def test_the_usual_forms_of_a_call_are_run(box, ran, text, count):
  reply = box.run(text)
  assert reply.info == {"from_tool": True, "tool_calls": count, "valid": True}
  assert reply.text == ("3" if count == 1 else "1: 3\n2: 3")
  assert ran == [(1, 2)] * count


@pytest.mark.parametrize(
  "text", ["", "3", "[1, 2]", r"\boxed{3}", '{"name": "Ada"}', "Use {'name': x}."]
)
def test_an_answer_is_not_a_call(box, text):
  assert box.run(text) is None


@pytest.mark.parametrize("tags", ["{}", "<tool_call>{}</tool_call>"])
@pytest.mark.parametrize(
  ("text", "advice"),
  [
    ('{"name":"add","arguments":{"a":1,', "not valid JSON"),
    ("[]", '"name"'),
    ("null", '"name"'),
    ("{}", '"name"'),
    ('{"name": "ad", "arguments": {}}', "Did you mean 'add'?"),
    ('{"name": "zzz", "arguments": {}}', "Choose from: add"),
    ("{'name': 'add', 'arguments': {'a': 1}}", "double quotes"),
    ('{"name": "add", "a": 1}', 'no "arguments"'),
    ('{"name": "add", "arguments": [1, 2]}', "must be an object"),
    ('{"name": "add", "arguments": {}}', "'a' is a required property. It takes a, b"),
    ('{"name": "add", "arguments": {"a": 1, "c": 2}}', "'c' was unexpected"),
    ('{"name": "add", "arguments": {"a": true}}', "not of type 'integer'"),
    ('{"name": "add", "arguments": {"a": NaN}}', "finite"),
    ('{"name": "add", "arguments": {"a": 1e999}}', "finite"),
    (r'{"name": "add", "arguments": {"a": "\ud800"}}', "valid characters"),
    (json.dumps(Call("add", {"a": "x" * 9999})._asdict()), "not of type 'integer'"),
    (ADD.replace("1", "9" * 5000), "finite"),
    (ADD.replace("1", "[" * 30 + "]" * 30), "too deeply"),
    (ADD.replace("1", "[" * 20_000), "too deeply"),
    (ADD.replace("1", "1" + " " * 10**6), "too long"),
    (f"[{', '.join([ADD] * 17)}]", "at most 16"),
    (f'[{ADD}, {{"name": "add", "arguments": {{}}}}]', "required"),
  ],
  ids=lambda x: x[:40],
)
def test_f1_a_bad_call_gets_advice_and_nothing_runs(box, ran, tags, text, advice):
  reply = box.run(tags.format(text))
  assert advice in reply.text and len(reply.text) < 250
  assert reply.info == {"from_tool": True, "tool_calls": 0, "valid": False}
  assert ran == []
  assert box.run(ADD).text == "3"


PIECES = [
  *'{}[]":,\\\n é😀\0',
  *["<tool_call>", "</tool_call>", "```", '"name"', '"arguments"', "null", "-1e5"],
]


def random_text(rng):
  return "".join(rng.choices(PIECES, k=rng.randrange(5)))


def random_value(rng, depth=0):
  size = range(rng.randrange(3))
  match rng.randrange(4 if depth < 4 else 2):
    case 0:
      return random_text(rng)
    case 1:
      return rng.choice([None, True, rng.randrange(-99, 99), rng.random()])
    case 2:
      return [random_value(rng, depth + 1) for _ in size]
  return {random_text(rng): random_value(rng, depth + 1) for _ in size}


def test_written_calls_are_read_back_and_damaged_ones_never_raise_anything_else():
  rng, outcomes = random.Random(0), []
  for _ in range(2000):
    calls = [
      Call(random_text(rng), {random_text(rng): random_value(rng)})
      for _ in range(rng.randint(1, 3))
    ]
    text = write_calls(calls)
    assert parse_calls(text) == calls
    if rng.random() < 0.5:
      text = text.replace("tool_call>", "")
    start = rng.randrange(len(text))
    text = text[:start] + random_text(rng) + text[start + rng.randrange(9) :]
    try:
      found = parse_calls(text)
    except BadCall as error:
      assert len(str(error)) < 200
      outcomes.append("refused")
    else:
      assert parse_calls(write_calls(found)) == found
      outcomes.append("read")
  assert min(map(outcomes.count, ["refused", "read"])) > 200


@pytest.mark.parametrize("piece", ['{"type":', '{"type": 1}', "<tool_call>", "{ ", " "])
def test_the_longest_reply_is_read_quickly(box, piece):
  text = "<think>" + piece * (parsing.MAX_CHARACTERS // len(piece) - 9) + "."
  start = time.process_time()
  reply = box.run(text)
  assert time.process_time() - start < 1
  assert reply is None or reply.calls == 0


def test_a_failure_is_a_result_unless_it_is_the_infrastructures():
  errors = {"key": KeyError("x"), "exit": SystemExit(2), "down": InfrastructureError()}

  def fail(how: str):
    """Fails."""
    raise errors[how]

  box = Toolbox([fail])
  assert box.run(call("fail", how="key")) == ("Error: KeyError: 'x'", 1)
  assert box.run(call("fail", how="exit")) == ("Error: SystemExit: 2", 1)
  with pytest.raises(InfrastructureError):
    box.run(call("fail", how="down"))


def test_long_results_are_cut_in_the_middle():
  box = Toolbox([Tool("long", "", {}, lambda: "a" + "x" * 9999 + "z")], max_reply=100)
  text = box.run(call("long") * 2).text
  assert len(text) <= 100 and text.count("[...]") == text.count("z") == 2


def test_a_schemas_reference_is_not_fetched(tmp_path):
  (file := tmp_path / "schema.json").write_text("{}")
  box = Toolbox([Tool("far", "", {"$ref": file.as_uri()}, lambda: "ran")])
  with pytest.raises(InfrastructureError, match="not in it"):
    box.run(call("far"))


def test_importing_is_light():
  heavy = "{'jax', 'transformers', 'pydantic', 'mcp', 'arl_jax.hosted'}"
  code = f"import sys, arl_jax.tools; print({heavy} & set(sys.modules))"
  assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def assert_serves(box):
  deposit, *_ = (x["function"] for x in box.schemas())
  assert deposit["description"] == "Adds to the total, and returns it."
  assert box.run(call("deposit", amount=2)) == ("2", 1)
  assert box.run(call("deposit", amount=9) + call("deposit", amount="9")).calls == 0
  assert box.run(call("deposit", amount=3)) == ("5", 1)
  assert box.run(call("process", action="fail")).text.startswith("Error: ")


def server_id(box):
  return int(box.run(call("process", action="")).text)


def assert_gone(pid):
  with pytest.raises(ProcessLookupError):
    os.kill(pid, 0)


def test_k9_an_mcp_server_on_stdio_is_started_used_and_stopped():
  pytest.importorskip("mcp")
  box = Toolbox(mcp=[shlex.join(SERVER)])
  try:
    assert_serves(box)
    assert box.run('{"name": "survey"}').text == 'Found 2.\n{"rows": [3, 4]}'
    pid = server_id(box)
  finally:
    box.close()
  assert_gone(pid)


@pytest.mark.slow
def test_an_mcp_server_that_hangs_or_crashes_is_replaced():
  pytest.importorskip("mcp")
  box = Toolbox(mcp=[shlex.join(SERVER)], mcp_timeout=3)
  try:
    for action, message in [("hang", "more than 3 seconds"), ("crash", "crashed")]:
      pid = server_id(box)
      assert message in box.run(call("process", action=action)).text
      assert_gone(pid)
    assert_serves(box)
  finally:
    box.close()


def test_an_mcp_server_at_a_url_is_used_and_its_loss_is_not_the_agents():
  pytest.importorskip("mcp")
  with socket.create_server(("127.0.0.1", 0)) as listener:
    fd, port = listener.fileno(), listener.getsockname()[1]
    box = Toolbox(mcp=[f"http://127.0.0.1:{port}/mcp"])
    server = subprocess.Popen([*SERVER, str(fd)], pass_fds=[fd])
    try:
      assert_serves(box)
      server.kill()
      server.wait()
      # The port stays this test's own, and refuses connections.
      listener.shutdown(socket.SHUT_RDWR)
      for _ in range(2):
        with pytest.raises(InfrastructureError, match="does not answer"):
          box.run(call("deposit", amount=1))
    finally:
      box.close()
      server.kill()
      server.wait()
