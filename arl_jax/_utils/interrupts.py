"""The signals that have asked this process to stop, for long work to look at."""

from arl_jax.errors import UsageError

received: list[int] = []
"""Their numbers. `run.system.signals` fills it while a run trains."""


class StoppedError(UsageError):
  """A rollout was given up, since the signal may also have hit its environments."""
