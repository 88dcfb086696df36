"""Plays held-out tasks as `arl-jax eval` does, and keeps every episode."""

import json
import pathlib
from collections.abc import Callable
from typing import Any

import jax

from arl_jax.run.evaluating.subjects import Subject
from arl_jax.run.storage import recording, transcripts

Episode = dict[str, Any]


def episodes(path: pathlib.Path, load: Callable[[], Subject]) -> list[Episode]:
  """The episodes in a file. If there is no such file, the subject plays them first."""
  if not path.exists():
    played = _played(load())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(played, indent=1, default=str))
    jax.clear_caches()  # Or every evaluation's programs would stay in memory.
  return json.loads(path.read_text())


def _played(subject: Subject) -> list[Episode]:
  evaluator, played = subject.evaluator, []
  chat, state = evaluator.parts.loader.policy.actions.chat, subject.states[0]
  how = int(state.step), chat, evaluator.config.agent, evaluator.tool_episodes
  tasks = evaluator.parts.setup.env.tasks
  for batch, _ in evaluator.batches(state):
    for record in recording.as_records(batch, *how):
      kept = {x: record[x] for x in ("success", "ending", "turns")}
      kept["task"] = tasks.find(record["task_seed"][0], True)[1]
      played.append(kept | {"transcript": transcripts.transcript(record, chat)})
  return played[: evaluator.count]
