"""Episodes in the terminal: played by a person, the expert, chance or a trained run."""

import contextlib
import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from arl_jax import envs
from arl_jax.data import order
from arl_jax.envs import scripted
from arl_jax.errors import UsageError, unknown
from arl_jax.hosted import scripted as hosted_scripted
from arl_jax.rollout.hosted import Setting
from arl_jax.run.building import assembly
from arl_jax.run.configuration.config import Config
from arl_jax.run.evaluating import outcomes, subjects
from arl_jax.run.storage import recording, transcripts
from arl_jax.run.system import machine

_PLAYERS = ("person", "expert", "random")


def play(config: Config, who: str) -> None:
  """Shows `eval.episodes` held-out tasks, each as it is played."""
  if who.lower() not in _PLAYERS:
    raise unknown("player", who, _PLAYERS)
  env = assembly.environment(config)
  try:
    if isinstance(env, Setting):
      _play_hosted(config, env, who.lower())
    else:
      _play_compiled(config, env, who.lower())
  except EOFError:
    print()


def watch(workdir: str, overrides: Mapping[str, Any]) -> None:
  """Shows what a run's model does on `eval.episodes` held-out tasks."""
  run = subjects.open_run(workdir, overrides)
  trials, contestants, _ = subjects.of_run(run)
  chat = trials.parts.origin.policy.actions.chat
  for played, tasks in trials.batches(contestants[run.config.eval.member]):
    records = recording.as_records(played, run.step, chat)
    counted = outcomes.counted(played, tasks, run.config.eval.choose)
    for i in counted[: trials.count - tasks.start].flat:
      if machine.is_leader():
        print(transcripts.transcript(records[i], chat), end="\n\n")


def _play_compiled(config: Config, env: envs.TextEnv, who: str) -> None:
  def person(seen: Sequence[str], said: Sequence[str]) -> str:
    return _ask(env.script.preface() * (not said) + seen[-1])

  player = {"person": person, "expert": env.expert, "random": None}[who]
  game = scripted.Game(env, 1, test=True)
  for key in jax.random.split(jax.random.key(config.eval.seed), config.eval.episodes):
    (played,) = game.play(player, key)
    seen = [env.script.preface() + played.seen[0], *played.seen[1:], played.last]
    ending = played.ending.name.capitalize().replace("_", " ")
    _show(seen, played.said * (who != "person"), ending, sum(played.rewards))


def _play_hosted(config: Config, setting: Setting, who: str) -> None:
  env, tasks, seed = setting.env, setting.tasks.test, config.eval.seed
  rng = random.Random(seed)

  def person(text: str) -> str:
    tools = [json.dumps(x.get("function", x)) for x in env.tools()]
    legal = " | ".join(env.legal() or ())
    return _ask("\n".join([text, *tools, *[f"[{legal}]"] * bool(legal)]))

  def at_random(_: str) -> str:
    if not (legal := env.legal()):
      raise UsageError(f"{config.env.name} lists no commands. Use --player=expert.")
    return rng.choice(legal)

  player = {"person": person, "expert": None, "random": at_random}[who]
  with contextlib.closing(env):
    for place in order.shuffled((seed,), len(tasks), 0, config.eval.episodes):
      played = hosted_scripted.play(env, tasks[place], player, rng.getrandbits(31))
      seen = [played.first, *(step.text for step in played.steps)]
      ending = "Success" if played.success else "No success"
      _show(seen, played.said * (who != "person"), ending, played.reward)


def _ask(text: str) -> str:
  print(transcripts.speech("env", text))
  return input(transcripts.speech("agent", "") + " ")


def _show(seen: Sequence[str], said: Sequence[str], ending: str, total: float) -> None:
  """Each command with what came before it, and then the end."""
  for text, command in zip(seen, said, strict=False):
    print(
      transcripts.speech("env", text), transcripts.speech("agent", command), sep="\n"
    )
  print(transcripts.speech("env", seen[-1]))
  print(f"{ending}, return {total:.2f}\n")
