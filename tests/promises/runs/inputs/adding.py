"""The tool of the stored run `1_two_calls`. Its signature is in that prompt."""


def add(a: int, b: int) -> int:
  """Adds two numbers."""
  return a + b
