"""Proofs checked by real Coq, in the real sandbox."""

import json
import random
import shutil
import time

import pytest

from arl_jax.errors import InfrastructureError, UsageError
from arl_jax.hosted.scripted import play
from arl_jax.suite.coq import lemmas as coq_lemmas
from arl_jax.suite.coq import tactics as coq_tactics
from arl_jax.suite.coq.env import Coq

pytestmark = [
  pytest.mark.xdist_group("coq"),
  pytest.mark.skipif(
    not (shutil.which("coqidetop.opt") and shutil.which("bwrap")),
    reason="Coq or bubblewrap is not installed",
  ),
]

SOURCE = r"""
(* Lemma hidden : False. (* nested *) "*)" *)
Axiom cheat : False.
Parameter P : nat -> Prop.
Axiom zero : P 0.
Ltac leave := admit.
Fixpoint double (n : nat) := match n with 0 => 0 | S m => S (S (double m)) end.
Example two := 2.
Definition one : nat. Proof. exact 1. Defined.
Theorem double_add (n : nat) : double n = n + n.
Proof.
  induction n as [| m IH].
  - reflexivity.
  - simpl. rewrite (* why not. *) IH. { rewrite <- plus_n_Sm. reflexivity. }
Qed.
Lemma dropped : 0 = 1. Abort.
Lemma open : forall n, P n -> P n. Admitted.
Lemma again : forall m, P m -> P m. Proof. intros. assumption. Qed.
Lemma some : exists n, P n. Proof. eexists. apply zero. Qed.
Section Local.
  Variable Q : Prop.
  Hypothesis q : Q.
  Lemma both : Q /\ Q. Proof. split. all: exact q. Qed.
End Local.
"""


@pytest.fixture(scope="module")
def env():
  env = Coq(tactic_seconds=1)
  yield env
  env.close()


@pytest.fixture(scope="module")
def lemmas(env, tmp_path_factory):
  (path := tmp_path_factory.mktemp("coq") / "lemmas.v").write_text(SOURCE)
  return {x["statement"].split()[1]: x for x in env.load(str(path), {})}


def lemma(statement="forall A B : Prop, A /\\ B -> B", *preamble):
  return {"preamble": preamble, "statement": f"Lemma goal : {statement}.", "proof": []}


def gold(env, task):
  """Plays the expert, whose tactics must be on offer without its help."""

  def player(_):
    assert env.expert() in coq_tactics.offered(env._goals[0])
    return env.expert()

  return play(env, task, player)


@pytest.mark.parametrize("difficulty", coq_lemmas.LENGTHS)
def test_generated_lemmas(env, difficulty):
  source = Coq(difficulty, train_lemmas=60, test_lemmas=15)
  train, test = source.generate(False), source.generate(True)
  assert len(set(map(env.identity, train + test))) == 75
  assert test == source.generate(True)
  for task in test:
    played = gold(env, task)
    assert played.success and played.reward == 1
    assert len(played.said) in coq_lemmas.LENGTHS[difficulty]


def test_a_transcript(env):
  said = ["intros.", "split", "simpl", "destruct H", " exact\nH0. "]
  played = play(env, lemma(), said)
  assert [(x.text, x.info.get("valid", True)) for x in played.steps] == [
    ("H : A /\\ B\nGoal: B", True),
    ("Not an inductive product.", False),
    ("No progress.", False),
    ("H : A\nH0 : B\nGoal: B", True),
    ("Qed.", True),
  ]


def test_legal_tactics_are_not_filtered(env):
  play(env, lemma("forall n : nat, n = 0 -> n + 0 = 0"), ["intros"])
  assert {"left", "apply H", "rewrite <- H", "induction n"} <= set(env.legal())
  assert not any(coq_tactics.refusal(x, automation=False) for x in env.legal())


@pytest.mark.parametrize(
  "action",
  [
    "admit", "give_up", "Admitted.", "Abort.", "Qed.", "shelve", "", "\0", "\ud800",
    "Axiom a : False.", "idtac. Admitted.", "idtac). Admitted. (idtac", "(* *) admit",
    'idtac "a. b"', "idtac.\nAbort.\nLemma goal : True. exact I.", "</string>",
    'Redirect "out" Print nat.', "Load secret.", "Require Import Classical.", "Quit.",
    "exact_no_check I", "native_compute", "idtac; " * 1000,
  ],
  ids=lambda x: ascii(x[:20]),
)  # fmt: skip
def test_nothing_proves_false(env, action):
  played = play(env, lemma("False"), [action, "exact I"])
  assert played.reward == 0 and not played.success
  assert all(len(x.text) < 140 for x in played.steps)


def test_the_kernel_has_the_last_word(env):
  played = play(env, lemma("nat -> False"), ["fix f 1", "exact f"])
  assert played.steps[-1].text.startswith("Qed failed") and played.reward == 0


def test_an_endless_tactic_is_stopped(env):
  start = time.monotonic()
  played = play(env, lemma(), ["do 999 do 999 do 999 idtac", "tauto"])
  assert played.steps[0].text.endswith("Timeout!") and played.success
  assert time.monotonic() - start < 10


def test_automation_can_be_refused(env, monkeypatch):
  assert play(env, lemma(), ["tauto"]).success
  monkeypatch.setattr(env, "automation", False)
  assert play(env, lemma(), ["intros; tauto"]).steps[0].text == "tauto is not allowed."


@pytest.mark.slow
def test_a_library_tactic(env):
  task = lemma("forall n : nat, n + 2 > n", "Require Import Lia.")
  assert play(env, task, ["lia"]).success


def test_a_dead_coq_is_restarted(env):
  env.reset(lemma(), 0)
  env._session._process.kill()
  env._session._process.wait()
  with pytest.raises(InfrastructureError):
    env.step("intros")
  assert play(env, lemma(), ["tauto"]).success


def test_a_source_file(env, lemmas):
  assert list(lemmas) == ["double_add", "open", "again", "some", "both"]
  for task in lemmas.values():
    assert not task["proof"] or play(env, task).success
  assert play(env, lemmas["open"], ["trivial"]).success
  with pytest.raises(UsageError, match="no next tactic for open"):
    play(env, lemmas["open"])


@pytest.mark.parametrize(
  ("action", "reply"),
  [
    ("destruct cheat", "That assumes cheat."),
    ("exact open", "That assumes open."),
    ("leave", "Giving up proves nothing."),
  ],
)
def test_new_assumptions_earn_nothing(env, lemmas, action, reply):
  [step] = play(env, lemmas["again"], [action]).steps
  assert step[:3] == (reply, 0, True)


def test_axioms_can_be_granted(env, lemmas, monkeypatch):
  monkeypatch.setattr(env, "axioms", {"open"})
  assert play(env, lemmas["again"], ["exact open"]).success


def test_a_task_file(env, tmp_path):
  rows = [
    {"statement": "t = 3", "preamble": "Definition t := 3.", "proof": "reflexivity."},
    {"statement": "Theorem t (A : Prop) : A -> A.", "proof": ["intro", "exact H."]},
  ]
  (path := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
  assert [play(env, x).success for x in env.load(str(path), {})] == [True, True]


@pytest.mark.parametrize(
  ("name", "text", "message"),
  [
    ("a.v", "Lemma a : nope. Admitted.", "a.v: Coq rejects the lemma a .* nope"),
    ("a.v", "Definition a := 1.", "states nothing"),
    ("a.v", "Lemma a : True. (* ", "never closed"),
    pytest.param("a.v", " " * (2**24 + 1), "over 16,777,216 bytes", id="large"),
    ("a.jsonl", '{"statement": "1 = true"}', "line 1: Coq rejects"),
    ("a.jsonl", '{"statement": "True. Admitted."}', "several sentences"),
  ],
)
def test_bad_files(env, tmp_path, name, text, message):
  (tmp_path / name).write_text(text)
  with pytest.raises(UsageError, match=message):
    env.load(str(tmp_path / name), {})


@pytest.mark.slow
@pytest.mark.parametrize("difficulty", coq_lemmas.LENGTHS)
def test_counts(env, difficulty):
  tasks, rng = Coq(difficulty).generate(test=True), random.Random(0)
  won = [
    sum(gold(env, x).success for x in tasks),
    sum(play(env, x, [*x["proof"][:-1], "admit"]).success for x in tasks),
    sum(play(env, x, lambda _: rng.choice(env.legal())).success for x in tasks),
  ]
  print(f"\ndifficulty {difficulty}: gold, admitted, random {won}")
  assert won[:2] == [300, 0]
