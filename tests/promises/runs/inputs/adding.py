"""The tool of the stored run `1_two_calls`. Its docstring is part of that run's prompt."""


def add(a: int, b: int) -> int:
  """Adds two numbers."""
  return a + b
