"""Reads the files of the Berkeley Function Calling Leaderboard."""

import pathlib
from collections.abc import Mapping
from typing import Any

from arl_jax.data import load_tasks
from arl_jax.errors import UsageError, located, unknown
from arl_jax.hosted.base import Task, column
from arl_jax.tools.definition import schema_of

_TYPES = {
  "any": None,
  "dict": "object",
  "float": "number",
  "tuple": "array",
  **{x: x for x in ("array", "boolean", "integer", "number", "object", "string")},
}


def load(path: str, columns: Mapping[str, str], answers: str = "") -> list[Task]:
  """The cases in a file, each with its `id`, `prompt`, `tools` and `accepted` calls.

  `answers` is the file of answers, or a folder that has it under the name of `path`. By
  default that folder is `possible_answer`, beside `path`. Cases that have their own
  `ground_truth` need no such file.
  """
  rows = load_tasks(path, columns)
  joined = {} if all("ground_truth" in x for x in rows) else _answers(path, answers)
  tasks = []
  for row in rows:
    with located(row.where):
      tasks.append(_task(row, joined))
  return tasks


def json_schema(parameter: Any) -> dict[str, Any]:
  """Converts a parameter description from BFCL's types to JSON Schema.

  >>> json_schema({"type": "tuple", "items": {"type": "float"}})
  {'type': 'array', 'items': {'type': 'number'}}
  """
  if not isinstance(parameter, dict) or not isinstance(
    parameter.get("properties", {}), dict
  ):
    raise UsageError('Describe each parameter by an object, as in {"type": "string"}.')
  if (kind := str(parameter.get("type", "any"))) not in _TYPES:
    hint = "Use the Python categories; those for Java and JavaScript cannot be read."
    raise unknown("parameter type", kind, (), hint)
  schema = {k: v for k, v in parameter.items() if k not in ("type", "optional")}
  if "properties" in schema:
    schema["properties"] = {k: json_schema(v) for k, v in schema["properties"].items()}
  if "items" in schema:
    schema["items"] = json_schema(schema["items"])
  return {"type": _TYPES[kind], **schema} if _TYPES[kind] else schema


def _answers(path: str, answers: str) -> dict[str, Any]:
  cases = pathlib.Path(path).expanduser()
  file = pathlib.Path(answers or cases.parent / "possible_answer").expanduser()
  if not answers or file.is_dir():
    file /= cases.name
  if not file.is_file():
    raise UsageError(
      f"The answers to {path} are not in {file}. Name their file or folder in "
      "--env.options.answers."
    )
  return {str(x.get("id")): x.get("ground_truth") for x in load_tasks(str(file))}


def _task(row: Mapping[str, Any], answers: Mapping[str, Any]) -> Task:
  prompt = _request(column(row, "question", "prompt"))
  functions = column(row, "function")
  if not _list_of(functions, dict) or not all("name" in x for x in functions):
    raise UsageError("Make its 'function' a list of {name, description, parameters}.")
  tools = [
    schema_of(x["name"], x.get("description", ""), json_schema(x.get("parameters", {})))
    for x in functions
  ]
  accepted = row.get("ground_truth") or answers.get(str(row.get("id")))
  if not accepted:
    raise UsageError(
      f"No answer has the id {row.get('id')!r}. Use cases and answers of one release."
    )
  if not _list_of(accepted, dict) or not all(map(_is_call, accepted)):
    raise UsageError(
      "Make its 'ground_truth' a list of {function: {argument: [accepted values]}}."
    )
  names = [x["name"] for x in functions]
  for (name,) in accepted:
    if name not in names:
      raise unknown("function in its answer", name, names)
  return {"id": row.get("id"), "prompt": prompt, "tools": tools, "accepted": accepted}


def _request(question: Any) -> str:
  if isinstance(question, str):
    return question
  if _list_of(question, list) and len(question) == 1 and _list_of(question[0], dict):
    texts = [message.get("content") for message in question[0]]
    if _list_of(texts, str):
      return "\n\n".join(texts)
  raise UsageError(
    "Its 'question' is not one turn of messages. Use the single-turn categories."
  )


def _is_call(call: dict[str, Any]) -> bool:
  return len(call) == 1 and all(
    isinstance(x, dict) and all(isinstance(choices, list) for choices in x.values())
    for x in call.values()
  )


def _list_of(value: Any, kind: type) -> bool:
  return isinstance(value, list) and all(isinstance(x, kind) for x in value)
