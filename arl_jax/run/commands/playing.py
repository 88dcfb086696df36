"""Episodes in the terminal: played by a person, the expert, chance or a trained run."""

from collections.abc import Mapping
from typing import Any

from arl_jax.config.root import Config
from arl_jax.errors import unknown
from arl_jax.run import build
from arl_jax.run.evaluating import outcomes, subjects
from arl_jax.run.storage import recording, transcripts
from arl_jax.run.system import machine

_PLAYERS = ("person", "expert", "random")


def play(config: Config, who: str) -> None:
  """Shows `eval.episodes` held-out tasks, each as it is played."""
  if who.lower() not in _PLAYERS:
    raise unknown("player", who, _PLAYERS)
  try:
    for shown in build.environment(config).show(who.lower(), _ask):
      seen, actions = (
        shown.observations,
        shown.actions if who.lower() != "person" else (),
      )
      for text, action in zip(seen, actions, strict=False):
        print(
          transcripts.speech("env", text), transcripts.speech("agent", action), sep="\n"
        )
      print(transcripts.speech("env", seen[-1]))
      print(f"{shown.ending}, return {shown.total:.2f}\n")
  except EOFError:
    print()


def watch(workdir: str, overrides: Mapping[str, Any]) -> None:
  """Shows what a run's model does on `eval.episodes` held-out tasks."""
  run = subjects.open_run(workdir, overrides)
  evaluator, states, _ = subjects.of_run(run)
  chat = evaluator.parts.loader.policy.actions.chat
  for played, tasks in evaluator.batches(states[run.config.eval.member]):
    records = recording.as_records(played, run.step, chat)
    counted = outcomes.counted(played, tasks, run.config.eval.choose)
    for i in counted[: evaluator.count - tasks.start].flat:
      if machine.is_leader():
        print(transcripts.transcript(records[i], chat), end="\n\n")


def _ask(text: str) -> str:
  print(transcripts.speech("env", text))
  return input(transcripts.speech("agent", "") + " ")
