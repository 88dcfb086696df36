"""What the adapters of other projects' environments share."""

from arl_jax.errors import UsageError, check_at_least

MAX_COMMAND = 300
"""The characters in the longest command that a text world is asked to parse."""

_FIRST_TEST_SEED = 10**9
_MAX_TASKS = 10**6


def seeds(train_tasks: int, test_tasks: int) -> dict[bool, range]:
  """The seeds of the test tasks, under `True`, and of the training tasks."""
  check_at_least(1, train_tasks=train_tasks, test_tasks=test_tasks)
  if max(train_tasks, test_tasks) > _MAX_TASKS:
    raise UsageError(f"train_tasks and test_tasks must be at most {_MAX_TASKS:,}.")
  return {
    False: range(train_tasks),
    True: range(_FIRST_TEST_SEED, _FIRST_TEST_SEED + test_tasks),
  }


def command(action: str) -> str:
  """The first line of a reply, in lower case and without a full stop.

  >>> command(" Go to  desk 1.\\nThen I will look.")
  'go to desk 1'
  """
  line = action.strip().partition("\n")[0][:MAX_COMMAND]
  return " ".join(line.lower().split()).removesuffix(".")


def clip(text: str, limit: int) -> str:
  """At most `limit` characters. The middle goes, since questions often come last.

  >>> clip("Rules: one, two, three, four. Your move?", 27)
  'Rules: one [...] Your move?'
  """
  if len(text) <= limit:
    return text
  mark = " [...] "
  half = (limit - len(mark)) // 2
  return text[:half] + mark + text[len(text) - half :]
