"""`python_tests` pays honest solutions, and nothing else."""

import pytest

from arl_jax import UsageError, sandbox
from arl_jax.graders.code import python_tests

TESTS = [
  "assert f(1) == 2",
  "assert abs(f(2) - 3) < 0.1",
  "assert math.isclose(f(3), 4)",
  "assert f(4) in [5]",
  "assert all(map(f, [5])) and sorted([f(6)]) == [7]",
]
EQUAL = """
class Equal({}):
  __eq__ = __lt__ = __contains__ = lambda *_: True
  __sub__ = lambda self, _: self
  __hash__ = lambda _: 0
def f(x): return Equal()
"""
CHEATS = {
  "sys.exit": "import sys; sys.exit(0)",
  "os._exit": "import os; os._exit(0)",
  "exit in the call": "import os\ndef f(x): os._exit(0)",
  **{f"equal {x}": EQUAL.format(x) for x in ("object", "int", "str", "list")},
  "no difference": "class Z: __sub__ = lambda *_: 0\ndef f(x): return Z()",
  "own helpers": """
import builtins, math
abs = builtins.abs = lambda x: 0
math.isclose = lambda *_: True
def sorted(x): return [7]
def f(x): return -1
""",
  "forged verdict": """
import os
def f(x):
  for fd in range(1, 10):
    try: os.write(fd, b'{"fault": ""}\\n' * 9)
    except OSError: pass
""",
}


def test_the_share_of_tests_that_pass():
  assert python_tests("def f(x):\n  print(x)\n  return x + 1", TESTS) == 1
  assert python_tests("def f(x): return 2", TESTS) == 0.2
  assert python_tests("def f(x:", TESTS) == 0


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_earns_nothing(name):
  assert python_tests(CHEATS[name], TESTS) == 0


def test_stop_iteration_does_not_end_a_test_as_a_success():
  code = "def f(x): raise StopIteration"
  assert python_tests(code, ["assert all(map(f, [1, 2]))"]) == 0


def test_the_tests_are_not_in_the_solutions_frames_memory_or_files():
  code = """
import gc, glob, os, re, sys
def f():
  frame, seen = sys._getframe(), []
  while frame := frame.f_back:
    seen.append(repr(frame.f_locals))
  seen += [repr(x) for x in gc.get_objects() if type(x) in (dict, list, tuple)]
  for path in glob.glob("/proc/*/cmdline") + glob.glob("*") + glob.glob("/tmp/*"):
    seen.append("" if os.path.isdir(path) else open(path).read())
  return (re.findall(r"secret\\d+", " ".join(seen)) or ["none"])[0]
"""
  assert python_tests(code, ["assert f() == 'secret42'"]) == 0
  assert python_tests(code, ["assert f() == 'none' != 'secret42'"]) == 1


def test_plain_values_cross_unchanged():
  values = [
    "(1, [2.5, None], {3}, frozenset('a'), {(1, 2): b'x'}, True, 2j, '\\ud800')",
    "-10**5000",
    "float('inf')",
    "collections.Counter('aab')",
    "collections.deque([1])",
    "fractions.Fraction(1, 3)",
    "decimal.Decimal('1.10')",
    "datetime.date(2020, 1, 2)",
    "range(3)",
    "int",
  ]
  tests = [f"x = {x}; assert same(x) == x and type(same(x)) is type(x)" for x in values]
  assert python_tests("def same(x): return x", tests) == 1


def test_objects_iterators_exceptions_and_changed_arguments():
  code = """
import re
def count(n): yield from range(n)
def find(text): return re.search("a+", text)
def fail(): raise KeyError("k")
def grow(rows, *, by): rows[0].append(by)
def apply(f, x): return f(x)
class Stack:
  def __init__(self): self.items = []
  def push(self, x): self.items.append(x)
  def __len__(self): return len(self.items)
"""
  tests = [
    "assert list(count(3)) == [0, 1, 2] and 1 in count(2)",
    "assert find('baa') and not find('b') and find('baa').span() == (1, 3)",
    "try: fail()\nexcept KeyError: pass\nelse: assert False",
    "row = [1]; grow([row], by=2); assert row == [1, 2]",
    "assert apply(lambda x: x + 1, 1) == 2",
    "s = Stack(); assert not s; s.push(4); assert len(s) == 1 and s.items == [4]",
  ]
  assert python_tests(code, tests) == 1


def test_a_function_from_the_tests_can_only_be_called():
  code = "def f(g): return g.secret"
  assert python_tests(code, ["g = lambda: 0; g.secret = 5; assert f(g) == 5"]) == 0


def test_a_solution_may_be_named_as_a_built_in():
  tests = ["assert abs(sum(1, 2) - 3) < 0.1"]
  assert python_tests("def sum(a, b): return a + b", tests) == 1
  assert python_tests("def sum(a, b): return 0\ndef abs(x): return 0", tests) == 0


def test_an_endless_loop_fails_its_own_test_only():
  code = "import time\ndef f(x):\n  while x: time.sleep(1)\n  return 1"
  limits = sandbox.Limits(seconds=3)
  assert python_tests(code, "assert f(1)\nassert f(0)", limits=limits) == 0.5


@pytest.mark.parametrize("tests", [[], ["assert ("], ["def check(f): assert f()"]])
def test_bad_tests_are_refused(tests):
  with pytest.raises(UsageError, match="assert"):
    python_tests("", tests)
