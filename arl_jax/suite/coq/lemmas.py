"""Generates lemmas of logic and of natural numbers, each with a proof."""

import functools
import itertools
import random
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

LENGTHS: Mapping[int, tuple[int, ...]] = {1: (2, 3), 2: (4, 5), 3: (6,)}
"""The number of tactics in a proof, by difficulty."""

_ALWAYS = 0xFFFF
_LEVELS = {"~": 1, "/\\": 2, "\\/": 3, "->": 4}


class _Formula(NamedTuple):
  text: str
  # A bit for each of the 16 valuations of the four atoms.
  truth: int
  op: str = ""
  parts: tuple["_Formula", ...] = ()


_Context = dict[str, _Formula]
_FALSE = _Formula("False", 0)
_ATOMS = tuple(map(_Formula, "ABCD", (0xAAAA, 0xCCCC, 0xF0F0, 0xFF00)))


def generate(
  difficulty: int, count: int, test: bool
) -> Iterator[tuple[str, list[str]]]:
  """Distinct statements with their proofs. A quarter are about numbers.

  Variables are named in order of appearance, and a hash of the statement decides its
  split, so no test statement is a training statement with other names.
  """
  rng = random.Random(2 * difficulty + test)
  seen: set[str] = set()
  while len(seen) < count:
    length = rng.choice(LENGTHS[difficulty])
    draw = _arithmetic if rng.random() < 0.25 else _logic
    for statement, proof in draw(rng, length):
      key = re.sub("[()]", "", statement)
      if key not in seen and (zlib.crc32(key.encode()) % 4 == 0) == test:
        seen.add(key)
        yield statement, proof
        break


def _quantified(text: str, letters: str, kind: str) -> str:
  """Renames the variables in order of appearance, and quantifies over them."""
  variable = re.compile(rf"\b[{letters}]\b")
  names = dict(zip(dict.fromkeys(variable.findall(text)), letters, strict=False))
  body = variable.sub(lambda x: names[x[0]], text)
  return f"forall {' '.join(names.values())} : {kind}, {body}"


def _bracketed(x: _Formula, level: int) -> str:
  return f"({x.text})" if _LEVELS.get(x.op, 0) >= level else x.text


@functools.lru_cache(2**14)
def _join(op: str, a: _Formula, b: _Formula) -> _Formula:
  if op == "~":
    return _Formula(f"~ {_bracketed(a, 2)}", a.truth ^ _ALWAYS, op, (a, _FALSE))
  implied = a.truth ^ _ALWAYS | b.truth
  truth = {"/\\": a.truth & b.truth, "\\/": a.truth | b.truth, "->": implied}[op]
  text = f"{_bracketed(a, _LEVELS[op])} {op} {_bracketed(b, _LEVELS[op] + 1)}"
  return _Formula(text, truth, op, (a, b))


def _formula(rng: random.Random, size: int) -> _Formula:
  """A formula with `size` connectives, none of which joins equivalent parts."""
  if not size:
    return rng.choice(_ATOMS)
  if size == 1 and rng.random() < 0.15:
    return _join("~", rng.choice(_ATOMS), _FALSE)
  while True:
    left = rng.randrange(size)
    a, b = _formula(rng, left), _formula(rng, size - 1 - left)
    if a.truth != b.truth:
      return _join(rng.choice(("/\\", "\\/", "->")), a, b)


def _logic(rng: random.Random, length: int) -> Iterator[tuple[str, list[str]]]:
  while True:
    # Drawing formulas is the slow part, so a pool of them serves several attempts.
    pool = [_formula(rng, size) for size in (0, 0, 1, 1, 1, 2) * 2]
    goals = [x for x in pool if x.op != "->"]
    for _ in range(40):
      premises = list(dict.fromkeys(rng.choices(pool, k=rng.choice((1, 2, 3, 3)))))
      context, goal = _assume({}, *premises), rng.choice(goals)
      proof = _truth(context) and _prove(context, goal, length - 1)
      if proof and len(proof) == length - 1:
        text = " -> ".join(_bracketed(x, _LEVELS["->"]) for x in (*premises, goal))
        yield _quantified(text, "ABCD", "Prop"), ["intros", *proof]


def _truth(context: _Context) -> int:
  truth = _ALWAYS
  for x in context.values():
    truth &= x.truth
  return truth


def _assume(context: _Context, *formulas: _Formula) -> _Context:
  """Adds hypotheses under the names that Coq would give them."""
  names = itertools.chain("H", (f"H{i}" for i in itertools.count()))
  free = (x for x in names if x not in context)
  return context | {next(free): x for x in formulas}


def _moves(
  context: _Context, goal: _Formula
) -> Iterator[tuple[str, list[tuple[_Context, _Formula]]]]:
  """Tactics that apply, each with the goals that it leaves."""
  known = context.values()
  if goal in known:
    yield "assumption", []
  if any(x.op == "~" and x.parts[0] in known for x in known):
    yield "contradiction", []
  if goal.op in ("->", "~"):
    yield "intro", [(_assume(context, goal.parts[0]), goal.parts[1])]
  elif goal.op == "/\\":
    yield "split", [(context, x) for x in goal.parts]
  elif goal.op == "\\/":
    yield "left", [(context, goal.parts[0])]
    yield "right", [(context, goal.parts[1])]
  for name, x in context.items():
    if x.op in ("/\\", "\\/"):
      rest = {key: value for key, value in context.items() if key != name}
      cases = [x.parts] if x.op == "/\\" else [(part,) for part in x.parts]
      yield f"destruct {name}", [(_assume(rest, *case), goal) for case in cases]
    premises = []
    while x.op in ("->", "~") and goal.op != "->":
      premises.append((context, x.parts[0]))
      if (x := x.parts[1]) == goal:
        yield f"apply {name}", premises
        break


def _prove(context: _Context, goal: _Formula, most: int) -> list[str] | None:
  """The shortest proof by `_moves`, if it has at most `most` tactics."""
  if most < 1 or _truth(context) & ~goal.truth:
    return None
  best = None
  for tactic, goals in _moves(context, goal):
    proof = [tactic]
    for i, subgoal in enumerate(goals):
      part = _prove(*subgoal, most - len(proof) - (len(goals) - 1 - i))
      if part is None:
        break
      proof += part
    else:
      best, most = proof, len(proof) - 1
    if most <= 1:  # The moves that leave no goal come first.
      break
  return best


def _term(rng: random.Random, leaves: str, size: int, ops: str = "++*S") -> str:
  """A term, in brackets unless it is a leaf."""
  if not size:
    return rng.choice(leaves)
  if (op := rng.choice(ops)) == "S":
    return f"(S {_term(rng, leaves, size - 1, ops)})"
  left = rng.randrange(size)
  a, b = (_term(rng, leaves, n, ops) for n in (left, size - 1 - left))
  return f"({a} {op} {b})"


def _equal(a: str, b: str) -> str:
  return " = ".join(x[1:-1] if x.startswith("(") else x for x in (a, b))


def _arithmetic(rng: random.Random, length: int) -> Iterator[tuple[str, list[str]]]:
  while True:
    if length == 2:
      text, proof = _computation(rng)
    elif length == 6:
      text, proof = _induction(rng)
    else:
      text, proof = _rewriting(rng, length - 2)
    # To Coq, `S 1` is `2`: one statement could be on both sides of the split.
    if re.search(r"\b[nmpq]\b", text) and not re.search(r"S \d", text):
      yield _quantified(text, "nmpq", "nat"), ["intros", *proof]


def _computation(rng: random.Random) -> tuple[str, list[str]]:
  t, u = (_term(rng, "nmpnmp123", rng.randrange(3)) for _ in range(2))
  if rng.random() < 0.3:
    return f"{_equal(f'(S {t})', '0')} -> {_equal(u, 'n')}", ["discriminate"]
  sides = rng.choice(
    [
      (f"(0 + {t})", t),
      (f"(1 + {t})", f"(S {t})"),
      (f"(0 * {t})", "0"),
      (f"(S {t} + {u})", f"(S ({t} + {u}))"),
    ]
  )
  return _equal(*rng.sample(sides, 2)), ["reflexivity"]


def _rewriting(rng: random.Random, count: int) -> tuple[str, list[str]]:
  """Equations that define variables, and a goal that needs all of them."""
  while True:
    start = end = _term(rng, "nmpnmp12", rng.randint(1, 2))
    equations = []
    for i, variable in enumerate("nmp"[:count]):
      if variable not in end:
        break
      value = _term(rng, "mpq"[i:] * 2 + "012", rng.randrange(2))
      end = end.replace(variable, value)
      backwards = rng.random() < 0.3
      sides = (value, variable) if backwards else (variable, value)
      equations.append((_equal(*sides), "<- " * backwards))
    else:
      break
  shuffled = rng.sample(equations, count)
  names = dict(zip(shuffled, ("H", "H0", "H1"), strict=False))
  text = " -> ".join([*(x for x, _ in shuffled), _equal(*rng.sample((start, end), 2))])
  return text, [*(f"rewrite {x[1]}{names[x]}" for x in equations), "reflexivity"]


def _induction(rng: random.Random) -> tuple[str, list[str]]:
  # With no numeral and no S in them, `simpl` leaves these terms as in the hypothesis.
  t, u = (_term(rng, "mpq", rng.randrange(4), "+*") for _ in range(2))
  sides = rng.choice(
    [
      ("(n + 0)", "n"),
      ("(n * 1)", "n"),
      ("(n * 0)", "0"),
      ("(n + 1)", "(S n)"),
      (f"(n + S {t})", f"(S (n + {t}))"),
      (f"(n + S {t})", f"(1 + n + {t})"),
      (f"(n + 0 + {t})", f"(n + {t})"),
      (f"(n * 1 + {t})", f"(n + {t})"),
      (f"(n + ({t} + {u}))", f"(n + {t} + {u})"),
    ]
  )
  proof = ["induction n", "reflexivity", "simpl", "rewrite IHn", "reflexivity"]
  return _equal(*sides), proof
