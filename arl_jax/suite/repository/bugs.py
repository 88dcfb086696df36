"""Synthetic tasks for `repository`: a tiny project with one wrong line."""

import difflib
import itertools
import random
from collections.abc import Iterator

from arl_jax.hosted.base import Task

# The name, what it should return, the right expression, and wrong ones.
_FUNCTIONS = (
  ("add", "x plus K", "x + K", ("x - K", "x * K")),
  ("scale", "x times K", "x * K", ("x + K", "x // K")),
  ("wrap", "the remainder of x divided by K", "x % K", ("x // K", "x - K")),
  ("cap", "the smaller of x and K", "min(x, K)", ("max(x, K)", "x")),
  ("gap", "the distance between x and K", "abs(x - K)", ("x - K", "abs(x + K)")),
  ("power", "x to the power K", "x ** K", ("x * K", "x ^ K")),
  ("left", "K minus x", "K - x", ("x - K", "K + x")),
  ("square", "x squared, plus K", "x * x + K", ("x + x + K", "x * x - K")),
  ("twice", "twice the sum of x and K", "2 * (x + K)", ("2 * x + K", "x + K")),
  ("reduce", "x minus K", "x - K", ("x + K", "K - x")),
  ("floor", "the larger of x and K", "max(x, K)", ("min(x, K)", "K")),
  ("share", "x divided by K, rounded down", "x // K", ("x % K", "x * K")),
)
_TRAINING = 9
_MODULES = ("calc", "maths", "tools", "util")
_INPUTS = (1, 12, 0, 5, 23, 40)


def tasks(test: bool) -> Iterator[Task]:
  """The test tasks have functions that no training task has."""
  functions = _FUNCTIONS[_TRAINING:] if test else _FUNCTIONS[:_TRAINING]
  for broken, k, bug in itertools.product(functions, range(2, 10), range(2)):
    rng = random.Random(f"{broken[0]} {k} {bug}")
    other = rng.choice([x for x in functions if x != broken])
    pair, module = rng.sample([broken, other], 2), rng.choice(_MODULES)
    name, meaning, right, wrong = (
      x.replace("K", str(k)) for x in (*broken[:3], broken[3][bug])
    )
    formulas = {x[0]: x[2].replace("K", str(k)) for x in pair}
    good, bad = _source(formulas), _source(formulas | {name: wrong})
    x = next(x for x in _INPUTS if _value(right, x) != _value(wrong, x))
    path, line = f"{module}.py", 2 + 4 * pair.index(broken)
    hidden = "tests/test_more.py"
    yield {
      "problem_statement": f"{name}(x) in {path} should return {meaning}, but "
      f"{name}({x}) gives {_value(wrong, x)}.",
      "files": {path: bad, "tests/test_it.py": _tests(module, {name: right}, (x,))},
      "patch": _diff(path, bad, good),
      "test_patch": _diff(hidden, "", _tests(module, formulas, _INPUTS)),
      "fail_to_pass": [f"{hidden}::test_{name}"],
      "pass_to_pass": [f"{hidden}::test_{other[0]}"],
      "commands": [f"cat -n {path}", f"edit {path} {line}     return {right}"],
    }


def _value(formula: str, x: int) -> int:
  return eval(formula, {"x": x})  # Only ever one of the formulas above.


def _source(formulas: dict[str, str]) -> str:
  return "\n\n".join(f"def {k}(x):\n    return {v}\n" for k, v in formulas.items())


def _tests(module: str, formulas: dict[str, str], inputs: tuple[int, ...]) -> str:
  lines = [f"import {module}"]
  for name, formula in formulas.items():
    lines += ["", "", f"def test_{name}():"]
    for x in inputs:
      lines += [f"    found = {module}.{name}({x})"]
      lines += [f"    assert type(found) is int and found == {_value(formula, x)}"]
  return "\n".join([*lines, ""])


def _diff(path: str, old: str, new: str) -> str:
  before = f"a/{path}" if old else "/dev/null"
  lines = old.splitlines(keepends=True), new.splitlines(keepends=True)
  return "".join(difflib.unified_diff(*lines, before, f"b/{path}"))
