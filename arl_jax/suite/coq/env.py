"""Formal proof: one tactic a turn, checked by Coq."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from arl_jax import sandbox
from arl_jax._utils import imports, strings
from arl_jax.data import records
from arl_jax.errors import InfrastructureError, UsageError, check_range, located
from arl_jax.hosted.base import HostedEnv, Step, Task, column
from arl_jax.suite.coq import lemmas, source, tactics
from arl_jax.suite.coq.session import Goal, Rejected, Session, Stopped

_SETUP_SECONDS = 60
_GRACE_SECONDS = 3
# Listing the assumptions reads every library proof that was used.
_QED_SECONDS = 20
_MAX_LEMMAS = 50_000
_MAX_BYTES = 2**24
_MAX_PART = 600
# Otherwise `lia`, `nia` and `nra` write cache files.
_NO_CACHES = ("Unset Lia Cache.", "Unset Nia Cache.", "Unset Nra Cache.")
_ASSUMPTION = re.compile(r"^(\S+)\s+(?::|is |relies )", re.M)


class Coq(HostedEnv):
  """Prove a lemma tactic by tactic, checked by Coq.

  Args:
    difficulty: The level of generated lemmas: 1, 2 or 3.
    train_lemmas: How many to generate for training.
    test_lemmas: How many to generate for testing.
    automation: Whether free text may use `auto`, `lia` and the like.
    axioms: Axioms that a proof may use, beside the statement's and the reference's.
    tactic_seconds: The time limit of a tactic.
    max_turns: The limit on tactics in an episode, including failed ones.
  """

  def __init__(
    self,
    difficulty: int = 1,
    train_lemmas: int = 3000,
    test_lemmas: int = 300,
    automation: bool = True,
    axioms: list[str] = [],  # noqa: B006
    tactic_seconds: int = 2,
    max_turns: int = 8,
  ):
    check_range("difficulty", difficulty, 1, len(lemmas.LENGTHS))
    check_range("train_lemmas", train_lemmas, 1, _MAX_LEMMAS)
    check_range("test_lemmas", test_lemmas, 1, _MAX_LEMMAS // 10)
    check_range("tactic_seconds", tactic_seconds, 1, 600)
    check_range("max_turns", max_turns, 1, 10_000)
    self._session = Session(imports.program("coqidetop.opt", "coq"))
    sandbox.check()
    self.difficulty, self.automation, self.axioms = difficulty, automation, set(axioms)
    self.train_lemmas, self.test_lemmas = train_lemmas, test_lemmas
    self.tactic_seconds, self.max_turns = tactic_seconds, max_turns

  def generate(self, test: bool) -> Sequence[Task]:
    count = self.test_lemmas if test else self.train_lemmas
    return [
      {"preamble": [], "statement": f"Lemma goal : {statement}.", "proof": proof}
      for statement, proof in lemmas.generate(self.difficulty, count, test)
    ]

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    try:
      if not path.endswith(".v"):
        return super().load(path, columns)
      text = records.read_text(path, _MAX_BYTES)
      with located(path):
        tasks = list(source.lemmas(text))
        for task in tasks:
          self._open(task)
      if not tasks:
        raise UsageError(f"{path} states nothing. Add a Lemma or a Theorem.")
      return tasks
    finally:
      self.close()

  def parse(self, row: Mapping[str, Any]) -> Task:
    statement = str(column(row, "statement")).strip().removesuffix(".") + "."
    if not source.LEMMA.match(statement):
      statement = f"Lemma goal : {statement}"
    stated, *rest = source.sentences(statement)
    if rest:
      raise UsageError("Its statement is several sentences. Use preamble and proof.")
    proof = row.get("proof") or ""
    if isinstance(proof, list):
      proof = " ".join(f"{str(x).removesuffix('.')}." for x in proof)
    task = {
      "preamble": source.sentences(str(row.get("preamble") or "")),
      "statement": stated,
      "proof": source.tactics(source.sentences(str(proof))),
    }
    self._open(task)
    return task

  def identity(self, task: Task) -> str:
    return " ".join(_split(task)[1].split())

  def reset(self, task: Task, seed: int) -> str:
    self._task, self._goals = task, self._open(task)
    # The rest of the reference proof. It is cleared once the agent deviates from it.
    self._plan = list(task["proof"])
    return f"Prove it in Coq, one tactic a turn.\n{_describe(self._goals)}"

  def step(self, action: str) -> Step:
    tactic = " ".join(action.split()).removesuffix(".").strip()
    if refusal := tactics.refusal(tactic, self.automation):
      return self._invalid(refusal)
    try:
      goals = self._apply(tactic)
    except Rejected as error:
      return self._invalid(_shorten(error))
    except Stopped:
      return Step("Coq ran out of time or memory.", terminated=True)
    if goals is None:
      return Step("Giving up proves nothing.", terminated=True, info={"valid": False})
    if not goals:
      return self._finish()
    if self._plan[:1] == [tactic]:
      del self._plan[0]
    elif goals == self._goals:
      return self._invalid("No progress.")
    else:
      self._plan = []
    self._goals = goals
    return Step(_describe(goals), info={"state": repr(goals)})

  def legal(self) -> Sequence[str]:
    return tactics.offered(self._goals[0])

  def expert(self) -> str:
    if not self._plan:
      raise UsageError(
        f"The expert only follows a task's proof, and has no next tactic for "
        f"{_split(self._task)[0]}. Give each lemma a whole proof, and keep to it."
      )
    return self._plan[0]

  def close(self) -> None:
    self._session.close()

  def _open(self, task: Task) -> tuple[Goal, ...]:
    try:
      self._session.go_to([*task["preamble"], *_NO_CACHES], _SETUP_SECONDS)
      goals = self._session.run(task["statement"], _SETUP_SECONDS).goals
    except Rejected as error:
      raise UsageError(
        f"Coq rejects the lemma {_split(task)[0]} or what precedes it: "
        f"{_shorten(error)} Correct it so that coqc accepts it."
      ) from None
    except Stopped as error:
      raise InfrastructureError(f"Coq stopped: {error}") from None
    if not goals:
      raise UsageError(f"{_split(task)[0]} leaves nothing to prove. Remove its body.")
    return goals

  def _apply(self, tactic: str) -> tuple[Goal, ...] | None:
    """The goals after a tactic, or `None` if the tactic gave up a goal."""
    seconds = self.tactic_seconds + _GRACE_SECONDS
    sentence = tactics.sentence(tactic, self.tactic_seconds)
    reply = self._session.run(sentence, seconds)
    if reply.shelved and not reply.goals:
      reply = self._session.run("Unshelve.", seconds)
    return None if reply.given_up else reply.goals

  def _invalid(self, text: str) -> Step:
    return Step(text, info={"valid": False, "state": repr(self._goals)})

  def _finish(self) -> Step:
    try:
      new = self._assumptions("Qed.", _split(self._task)[0]) - self.axioms
      if new:
        new -= self._granted()
    except (Rejected, Stopped) as error:
      return Step(f"Qed failed. {_shorten(error)}", terminated=True)
    if new:
      return Step(f"That assumes {min(new)}.", terminated=True)
    return Step("Qed.", 1.0, terminated=True)

  def _assumptions(self, last: str, name: str) -> set[str]:
    """Runs a sentence, and returns the axioms on which `name` then depends."""
    seconds = self.tactic_seconds + _QED_SECONDS
    self._session.run(last, seconds)
    printed = self._session.run(f"Print Assumptions {name}.", seconds).printed
    _, heading, axioms = printed.partition("Axioms:")
    return set(_ASSUMPTION.findall(axioms) or [axioms]) if heading else set()

  def _granted(self) -> set[str]:
    """The axioms of the statement and of the reference proof."""
    name = _split(self._task)[0]
    self._open(self._task)
    self._session.run("Admitted.", _SETUP_SECONDS)
    stated = f"Definition {name}'type := ltac:(let T := type of @{name} in exact T)."
    granted = self._assumptions(stated, f"{name}'type")
    self._open(self._task)
    try:
      for tactic in self._task["proof"]:
        self._apply(tactic)
      return granted | self._assumptions("Qed.", name)
    except Rejected:
      return granted


def _split(task: Task) -> tuple[str, str]:
  """A lemma's name, and the rest of its statement."""
  match = source.LEMMA.match(task["statement"])
  assert match
  return match[1], match[2]


def _describe(goals: Sequence[Goal]) -> str:
  goal = goals[0]
  known = [x for x in goal.hypotheses if not re.fullmatch(r"[\w', ]+ : Prop", x)]
  context = "".join(f"{x}\n" for x in known)
  if len(context) > _MAX_PART:
    context = f"...{context[-_MAX_PART:]}"
  count = f" 1 of {len(goals)}" * (len(goals) > 1)
  return f"{context}Goal{count}: {strings.truncate_end(goal.conclusion, _MAX_PART)}"


def _shorten(error: Exception) -> str:
  """Coq's message, without the hypotheses that it repeats."""
  text = re.sub(r"In environment\s(?:.+ :=? .*\n(?: .*\n)*)*", "", str(error))
  return textwrap.shorten(text, 120, placeholder="...")
