"""Generates and scores Reasoning Gym's problems in the sandbox, over JSON lines.

It is run with `python -c`, and cannot import arl_jax.
"""

import contextlib
import functools
import inspect
import json
import os
import random
import re
import signal
import sys
from typing import Any

_EVALUATES = re.compile(r"(eval|parse_expr|sympify)\(\s*answer")
_FUNCTIONS = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|Abs")


def make(dataset: str, config: dict[str, Any], seed: int) -> tuple[Any, dict[str, Any]]:
  """A data set, and its problem for a seed."""
  import numpy as np

  # A few generators draw from the global state.
  random.seed(seed)
  np.random.seed(seed)
  problems = _dataset(dataset, json.dumps(config))
  return problems, problems[seed]


@functools.cache
def _dataset(name: str, config: str) -> Any:
  import reasoning_gym

  return reasoning_gym.create_dataset(name, seed=0, size=2**31, **json.loads(config))


def is_formula(answer: str) -> bool:
  """Whether text has no string, and no name but variables and common functions.

  A scorer that evaluates an answer would let any other text look up the solution.

  >>> is_formula("x**2*sin(x) + C"), is_formula("entry['answer']")
  (True, False)
  """
  words = re.findall(r"[^\W\d]\w*", answer)
  plain = all(len(x) == 1 or x.isupper() or _FUNCTIONS.fullmatch(x) for x in words)
  return plain and not set(answer) & set("'\"")


def score(problems: Any, entry: dict[str, Any], answer: str, seconds: float) -> float:
  """The scorer's verdict, from a child process; 0 if the answer hangs or crashes it."""
  evaluated = _EVALUATES.search(inspect.getsource(problems.score_answer))
  if evaluated and answer != entry["answer"] and not is_formula(answer):
    return 0.0
  reading, writing = os.pipe()
  if not (child := os.fork()):
    try:
      signal.setitimer(signal.ITIMER_REAL, seconds)
      os.write(writing, str(float(problems.score_answer(answer, entry))).encode())
    finally:
      os._exit(0)
  os.close(writing)
  os.waitpid(child, 0)
  with open(reading) as pipe:
    return float(pipe.read() or 0)


def serve(request: dict[str, Any]) -> dict[str, Any]:
  """The names of the data sets, a problem, or the score of an answer to it."""
  if not request:
    from reasoning_gym.factory import DATASETS

    return {"names": sorted(DATASETS)}
  problems, entry = make(request["dataset"], request["config"], request["seed"])
  reply = {"prompt": entry["question"], "answer": entry["answer"]}
  if "answer" in request:
    reply["score"] = score(problems, entry, request["answer"], request["seconds"])
  return reply


if __name__ == "__main__":
  replies = os.dup(1)
  # Whatever the library prints must not mix with the replies.
  for output in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), output)
  with open(replies, "w", buffering=1) as out, contextlib.suppress(BrokenPipeError):
    for line in sys.stdin:
      try:
        result = serve(json.loads(line))
      except Exception as error:
        result = {"error": str(error) or type(error).__name__}
      print(json.dumps(result, default=str), file=out)
