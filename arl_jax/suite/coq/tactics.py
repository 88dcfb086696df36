"""Validates a tactic, and lists the tactics that a constrained agent may choose."""

import re

from arl_jax.suite.coq.session import Goal

MAX_LENGTH = 500
_MAX_OFFERED = 300
_BASIC = ("intros", "intro", "split", "left", "right", "assumption", "contradiction")
_EQUATIONS = ("reflexivity", "simpl", "symmetry", "discriminate")
_AUTOMATION = re.compile(
  r"(?<![\w'])(\w*auto\w*|d?intuition|firstorder|(info_)?trivial|easy|now|done|by"
  r"|congruence|[ln][ir]a|psatz|nsatz|ring|field)(?![\w'])"
)
_SELECTOR = re.compile(r"(all|\d[\d ,-]*) ?:|")
_SORT = re.compile(r"(.* -> )?(Prop|Set|Type)")


def refusal(tactic: str, automation: bool) -> str | None:
  """Why a tactic, given without its full stop, is refused. `None` if it is allowed."""
  if not 0 < len(tactic) <= MAX_LENGTH or not tactic.isprintable():
    return f"Write one tactic, of at most {MAX_LENGTH} characters."
  if re.search(r'"|\(\*|\.(?![^\W\d])', tactic):
    return "Write one tactic, with no comment or string."
  if re.search(r"\b(native_compute|native_cast_no_check|psatz)\b|<<:", tactic):
    return "That tactic runs another program."
  if not automation and (word := _AUTOMATION.search(tactic)):
    return f"{word[0]} is not allowed."
  return None


def sentence(tactic: str, seconds: int) -> str:
  """The sentence that runs a tactic. Within brackets, Coq reads no command.

  >>> sentence("all: split", 2)
  'Timeout 2 all: ( split ).'
  """
  selector = _SELECTOR.match(tactic)
  assert selector
  return f"Timeout {seconds} {selector[0]} ( {tactic[selector.end() :].strip()} )."


def offered(goal: Goal) -> list[str]:
  """The basic tactics on a goal's hypotheses, whether or not they would work."""
  context = [x.partition(" :") for x in goal.hypotheses]
  text = " ".join([goal.conclusion, *(kind for _, _, kind in context)])
  mentioned = set(re.findall(r"[\w']+", text))
  found = [*_BASIC, *(_EQUATIONS if re.search("=|<>", text) else ())]
  for names, _, kind in context:
    if _SORT.fullmatch(kind.strip()):
      continue
    for name in names.split(", "):
      if name in mentioned or kind.strip() == "nat":
        found += [f"induction {name}", f"destruct {name}"]
        found += [f"exists {name}"] * ("exists" in mentioned)
      else:
        found += [f"apply {name}", f"destruct {name}"]
        found += [f"rewrite {name}", f"rewrite <- {name}"] * ("=" in kind)
  return found[:_MAX_OFFERED]
