"""The agent's settings."""

import dataclasses

from arl_jax.config.base import Settings, setting
from arl_jax.errors import UsageError

MAX_MARKER_BYTES = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentConfig(Settings):
  """How the model is prompted, and what it may answer."""

  prefix = "agent."

  system: str = setting("", "System prompt. Empty leaves it to the chat template.")
  examples: tuple[dict[str, str], ...] = setting(
    (), "Few-shot exchanges shown before the task: [{user: ..., assistant: ...}]."
  )
  commands: str = setting(
    "constrained",
    "Whether sampling is held to the grammar, or is free and parsed afterwards.",
    choices=("constrained", "free"),
  )
  temperature: float = setting(1.0, "For sampler, learner and reference.", above=0)
  thought_tokens: int = setting(0, "Budget for thought before a command.", least=0)
  thinks: str = setting(
    "always",
    "In which turns a thought may come: in all, or when asked, as for a reflection.",
    choices=("always", "asked"),
  )
  thought_end: str = setting(
    "</think>", "The text that ends a thought. It is forced when the budget runs out."
  )
  command_tokens: int = setting(16, "Budget for a free command.", least=1)
  min_command_tokens: int = setting(
    0, "Stop tokens are barred until a free command is this long.", least=0
  )
  command_end: str = setting("", "Text that ends a free command, beside stop tokens.")

  def __post_init__(self) -> None:
    super().__post_init__()
    for example in self.examples:
      if not (
        isinstance(example, dict)
        and set(example) == {"user", "assistant"}
        and all(isinstance(text, str) for text in example.values())
      ):
        raise UsageError(
          "Each of agent.examples needs text for 'user' and for 'assistant', and "
          f"nothing else; got {example!r}."
        )
    for name in ("thought_end", "command_end"):
      if len(getattr(self, name).encode()) > MAX_MARKER_BYTES:
        raise UsageError(f"agent.{name} must be at most {MAX_MARKER_BYTES} bytes.")
    if self.thought_tokens and not self.thought_end:
      raise UsageError(
        "agent.thought_tokens needs an agent.thought_end, like </think>."
      )

  @property
  def note(self) -> str:
    """What the first message must say for the agent to know how to answer."""
    if not self.thought_tokens:
      return ""
    end = "a line break" if self.thought_end == "\n" else self.thought_end.strip()
    when = "Think first, and" if self.thinks == "always" else "When asked to reflect,"
    return f"{when} end your thought with {end} before you reply."

  def reply(self, thought: str, command: str, asked: bool = False) -> str:
    """An action's text, as this agent would write it in a turn, `asked` or not."""
    thinks = self.thought_tokens and (asked or self.thinks == "always")
    end = self.command_end if self.commands == "free" else ""
    return (thought + self.thought_end if thinks else "") + command + end
