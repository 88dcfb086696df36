"""Shows episodes in the terminal: a person's, the expert's, random or a run's."""

from collections.abc import Mapping
from typing import Any

from arl_jax.config.root import Config
from arl_jax.errors import unknown
from arl_jax.run import build
from arl_jax.run.evaluating import outcomes, subjects
from arl_jax.run.storage import recording
from arl_jax.run.storage.transcripts import speech, transcript
from arl_jax.run.system import machine

_PLAYERS = ("person", "expert", "random")


def play(config: Config, who: str) -> None:
  """Shows `eval.episodes` held-out tasks, each as it is played."""
  if (player := who.lower()) not in _PLAYERS:
    raise unknown("player", who, _PLAYERS)
  try:
    for shown in build.environment(config).show(player, _ask):
      if player != "person":  # `_ask` has printed a person's turns.
        for text, action in zip(shown.observations, shown.actions, strict=False):
          print(speech("env", text), speech("agent", action), sep="\n")
      print(speech("env", shown.observations[-1]))
      print(f"{shown.ending}, return {shown.total:.2f}\n")
  except EOFError:
    print()


def watch(workdir: str, overrides: Mapping[str, Any]) -> None:
  """Shows what a run's model does on `eval.episodes` held-out tasks."""
  run = subjects.open_run(workdir, overrides)
  evaluator, states, _ = subjects.of_run(run)
  chat = evaluator.parts.loader.policy.actions.chat
  for played, tasks in evaluator.batches(states[run.config.eval.member]):
    records = recording.as_records(
      played, run.step, chat, tool_episodes=evaluator.tool_episodes
    )
    counted = outcomes.counted(played, tasks, run.config.eval.choose)
    for i in counted[: evaluator.count - tasks.start].flat:
      machine.print_once(transcript(records[i], chat) + "\n")


def _ask(text: str) -> str:
  print(speech("env", text))
  return input(speech("agent", "") + " ")
