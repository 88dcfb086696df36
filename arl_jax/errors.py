"""The errors that users are meant to read."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class UsageError(ValueError):
  """Bad input. The message names the cause and the fix; commands print it alone."""


class ContractError(UsageError):
  """An environment breaks the contract. The message says how."""


class InfrastructureError(Exception):
  """A fault that the agent's action did not cause, such as a server that is down.

  The episode is left out of the loss and of its group's baseline.
  """


class ActionError(ValueError):
  """A fault that the agent's action caused. The episode is trained on as a failure."""


def check_at_least(low: int, **options: float) -> None:
  """Refuses any of the options that is below `low`."""
  for name, value in options.items():
    if not value >= low:
      raise UsageError(f"{name} must be at least {low}, not {value}.")


def check_range(name: str, value: float, low: float, high: float) -> None:
  """Refuses an option outside `low` to `high`, both included."""
  if not low <= value <= high:
    raise UsageError(f"{name} must be from {low:,} to {high:,}, not {value}.")


@contextlib.contextmanager
def located(where: object) -> Iterator[None]:
  """Puts a location, such as a file's line, before the message of a `UsageError`."""
  try:
    yield
  except UsageError as error:
    raise UsageError(f"{where}: {error}") from None


def first_line(error: BaseException) -> str:
  """The start of another library's message, to quote in our own."""
  return str(error).strip().partition("\n")[0][:200]


def unknown(
  kind: str, name: object, known: Iterable[str], hint: str = ""
) -> UsageError:
  """An error for a name that is not among `known`, suggesting the nearest name.

  If no name is near, the error gives the `hint`, or else lists all known names.

  >>> print(unknown("environment", "gess", ["guess", "sokoban"]))
  Unknown environment 'gess'. Did you mean 'guess'?
  """
  known = sorted(known)
  by_lower = {option.lower(): option for option in known}
  nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
  if nearest:
    fix = f"Did you mean {by_lower[nearest[0]]!r}?"
  elif hint:
    fix = hint
  else:
    fix = f"Choose from: {', '.join(known)}." if known else "There are none."
  return UsageError(f"Unknown {kind} {name!r}. {fix}")
