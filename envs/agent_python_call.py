"""An agent in the `openai` client, which turns a request into a Python call.

arl-jax train --config=granite_agent --workdir=runs/a --tasks.path=cases.jsonl

A task is a BFCL case that has its `ground_truth`. The call is parsed, and never run.
"""

import ast
import json

import openai
from openai.types.chat import ChatCompletionMessageParam

from arl_jax import graders
from arl_jax.suite.calls.bfcl import json_schema

RULES = (
  "Turn the request into a call of the function. Reply with the call alone, in Python "
  "syntax."
)
FORMAT_REWARD = 0.25
CLIENT = openai.AsyncOpenAI(api_key="unset")


def messages(task: dict) -> list[ChatCompletionMessageParam]:
  """The rules, the function with a line for each parameter, and the request."""
  (function,) = task["function"]
  parameters = function["parameters"]
  lines = [f"Function {function['name']}: {function['description']}"]
  for name, x in parameters["properties"].items():
    optional = "" if name in parameters.get("required", ()) else ", optional"
    choices = f" One of {x['enum']}." if "enum" in x else ""
    lines.append(f"- {name} ({x['type']}{optional}): {x['description']}{choices}")
  lines += ["", f"Request: {task['question'][0][0]['content']}"]
  return [
    {"role": "system", "content": RULES},
    {"role": "user", "content": "\n".join(lines)},
  ]


def parsed(function: dict, reply: str) -> dict | None:
  """The arguments, if the reply is one call of the function with literal values."""
  names = [*function["parameters"]["properties"]]
  code = reply.strip().removeprefix("```python").strip("`").strip()
  try:
    call = ast.parse(code, mode="eval").body
    if not isinstance(call, ast.Call) or ast.unparse(call.func) != function["name"]:
      return None
    given = [*zip(names[: len(call.args)], call.args, strict=True)]
    given += [(x.arg, x.value) for x in call.keywords]
    arguments = json.loads(json.dumps({x: ast.literal_eval(y) for x, y in given}))
  except (SyntaxError, TypeError, ValueError):
    return None
  return arguments if len(arguments) == len(given) else None


def rewards(task: dict, reply: str) -> dict:
  """A little for a call of the function, and 1 more if BFCL accepts its arguments."""
  (function,) = task["function"]
  if (arguments := parsed(function, reply)) is None:
    return {"format": 0.0, "right": 0.0, "success": False}
  call = json.dumps({"name": function["name"], "arguments": arguments})
  tool = {"function": function | {"parameters": json_schema(function["parameters"])}}
  right = graders.function_calls(call, task["ground_truth"], [tool])
  return {"format": FORMAT_REWARD, "right": right, "success": right == 1}


async def run(task: dict, base_url: str, api_key: str) -> dict:
  client = CLIENT.with_options(base_url=base_url, api_key=api_key)
  response = await client.chat.completions.create(model="any", messages=messages(task))
  return rewards(task, response.choices[0].message.content or "")
