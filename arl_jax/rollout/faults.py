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
from arl_jax.rollout.groups import Group, Played

_UNPLAYED = messages.INFRASTRUCTURE, TOO_LONG
_BUGS = *_UNPLAYED, messages.EXCEPTION, messages.CRASH, messages.TIMEOUT
_NEARLY_ALL, _BATCHES = 0.9, 3  # Faults in that share of so many batches stop a run.
_MOST_SHOWN = 20  # Of the different messages from one line of code.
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
    self._shown: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    self._streaks, self._proven = collections.Counter[int](), False

  def see(self, played: Sequence[Played], step: int) -> dict[str, int]:
    """The batch's faults by kind, and the restarts of its episodes."""
    episodes = [(x, part.group) for part in played for x in part.episodes]
    faulty = [(x.fault, x.action, group) for x, group in episodes if x.fault]
    counts = collections.Counter(x.kind for x, *_ in faulty)
    alike = collections.Counter(_signature(x)[0] for x, *_ in faulty)
    self._proven |= self._training and step > 0  # By the steps before a resume.
    self._proven |= sum(counts[x] for x in _UNPLAYED) < len(episodes)
    if not self._proven:
      raise UsageError(f"No episode of a batch could be played. {faulty[0][0].detail}")
    for fault, action, group in faulty:
      self._show(fault, action, group, alike[_signature(fault)[0]], len(episodes))
    for source, count in collections.Counter(x.source for _, x in episodes).items():
      bugs = [
        x for x, _, y in faulty if y.source == source and x.kind in self._stopping
      ]
      going_on = len(bugs) >= _NEARLY_ALL * count
      self._streaks[source] = (self._streaks[source] + count) * going_on
      if self._streaks[source] >= _BATCHES * len(episodes):
        raise self._bug(source, max(bugs, key=lambda x: alike[_signature(x)[0]]))
    restarts = sum(x.restarts for x, _ in episodes)
    return {kind: counts[kind] for kind in FAULTS} | {"restarted": restarts}

  def _show(
    self, fault: Fault, action: str | None, group: Group, count: int, total: int
  ) -> None:
    place, message = _signature(fault)
    if message in (shown := self._shown[place]) or len(shown) == _MOST_SHOWN:
      return
    shown.add(message)
    source, task = self._tasks.find(group.task_seed[0], group.task_seed[1] > 1)
    after = "" if action is None else f", after the action {action[-200:]!r}"
    last = "\nFurther ones from there are only counted." * (len(shown) == _MOST_SHOWN)
    logging.warning(
      "%d of %d episodes (%.0f%%) ended in a fault like this, which faults/%s counts. "
      "One played %s%s.\n%s",
      *(count, total, 100 * count / total, fault.kind),
      *(self._tasks.sources[source].where(task), after, self._explained(fault) + last),
    )

  def _bug(self, source: int, fault: Fault) -> UsageError:
    name = self._tasks.sources[source].name
    which = f"the source {name}" if name else f"{_BATCHES} batches in a row"
    return UsageError(
      f"Nearly every episode of {which} ended in a fault, most often this one.\n"
      f"{fault.detail}\nFix its cause. {_TO_BLAME * (fault.kind not in _UNPLAYED)}"
    )

  def _explained(self, fault: Fault) -> str:
    if fault.kind == messages.EXCEPTION and self._skips:
      return f"{fault.detail}\nThey are left out of the loss. {_TO_BLAME}"
    return fault.detail


def _signature(fault: Fault) -> tuple[tuple[str, str], str]:
  """Where an exception was raised, and its message without the quoted values."""
  lines = fault.detail.splitlines()
  last = max((i for i, x in enumerate(lines) if x.startswith('  File "')), default=0)
  message = next((x for x in lines[last:] if not x.startswith(" ")), "")
  return (fault.kind, lines[last] if last else ""), _QUOTED.sub("", message)
