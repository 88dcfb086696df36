"""Counts and shows a hosted rollout's faults, and stops a run that has little else."""

import collections
import re
from collections.abc import Sequence

from absl import logging

from arl_jax.errors import UsageError
from arl_jax.hosted import messages
from arl_jax.hosted.messages import Fault
from arl_jax.hosted.taskset import TaskSet
from arl_jax.rollout.episode import FAULTS, TOO_LONG
from arl_jax.rollout.groups import Played

_UNPLAYED = messages.INFRASTRUCTURE, TOO_LONG
_BUGS = *_UNPLAYED, messages.EXCEPTION, messages.CRASH, messages.TIMEOUT
_NEARLY_ALL, _BATCHES = 0.9, 3  # Faults in that share of so many batches stop a run.
_MOST_SHOWN = 100
_QUOTED = re.compile(r"'.*'|\".*\"")
_TO_BLAME = (
  "If the agent's bad replies cause this, --rollout.on_error=fail trains on such "
  "episodes as failures."
)


class FaultLog:
  """Sees the batches of one rollout in turn."""

  def __init__(self, tasks: TaskSet, on_error: str, training: bool):
    self._tasks, self._skips, self._training = tasks, on_error == "skip", training
    self._stopping = _BUGS if training and self._skips else _UNPLAYED
    self._shown: set[tuple[str, ...]] = set()
    self._streak, self._proven = 0, False

  def see(self, played: Sequence[Played], step: int) -> dict[str, int]:
    """The batch's faults by kind, and the restarts of its episodes."""
    episodes = [(x, part.group) for part in played for x in part.episodes]
    faulty = [(x.fault, x.action, group) for x, group in episodes if x.fault]
    counts = collections.Counter(x.kind for x, *_ in faulty)
    alike = collections.Counter(_signature(x) for x, *_ in faulty)
    self._proven |= self._training and step > 0  # By the steps before a resume.
    self._proven |= sum(counts[x] for x in _UNPLAYED) < len(episodes)
    if not self._proven:
      raise UsageError(f"No episode of a batch could be played. {faulty[0][0].detail}")
    for fault, action, group in faulty:
      if (key := _signature(fault)) not in self._shown and len(
        self._shown
      ) < _MOST_SHOWN:
        self._shown.add(key)
        where = self._tasks.sources[group.source].where(group.task)
        after = "" if action is None else f", after the action {action[-200:]!r}"
        logging.warning(
          "%d of %d episodes (%.0f%%) ended in this fault, which faults/%s counts. One "
          "played %s%s.\n%s",
          *(alike[key], len(episodes), 100 * alike[key] / len(episodes), fault.kind),
          *(where, after, self._explained(fault)),
        )
    stopping = [x for x, *_ in faulty if x.kind in self._stopping]
    self._streak = (self._streak + 1) * (len(stopping) >= _NEARLY_ALL * len(episodes))
    if self._streak >= _BATCHES:
      commonest = max(stopping, key=lambda x: alike[_signature(x)])
      raise UsageError(
        f"Nearly every episode of {_BATCHES} batches in a row ended in a fault, most "
        f"often this one.\n{commonest.detail}\nFix its cause. "
        + _TO_BLAME
        * (commonest.kind not in _UNPLAYED)
      )
    restarts = sum(x.restarts for x, _ in episodes)
    return {kind: counts[kind] for kind in FAULTS} | {"restarted": restarts}

  def _explained(self, fault: Fault) -> str:
    if fault.kind == messages.EXCEPTION and self._skips:
      return f"{fault.detail}\nThey are left out of the loss. {_TO_BLAME}"
    return fault.detail


def _signature(fault: Fault) -> tuple[str, ...]:
  """Where an exception was raised, and its message without the quoted values."""
  lines = fault.detail.splitlines() or [""]
  frames = [i for i, x in enumerate(lines) if x.startswith('  File "')] or [0]
  message = next((x for x in lines[frames[-1] :] if not x.startswith(" ")), "")
  return fault.kind, lines[frames[-1]], _QUOTED.sub("", message)
