"""All the text of one compiled environment, before any tokenizer is chosen."""

from collections.abc import Mapping, Sequence

from arl_jax.errors import UsageError
from arl_jax.text.grammar import Grammar
from arl_jax.text.phrasebook import Phrasebook
from arl_jax.text.templates import Template, as_template

TASK, OPENING = "task", "opening"


class Script:
  """An environment's instructions, sentences and commands.

  The first user message is the instructions, the grammar's help, the `TASK` sentence
  and, if there is one, the `OPENING`, each on its own line. Every later user message is
  one of the replies, or several sentences on lines of their own.

  Attributes:
    instructions: The rules of the task, the same in every episode.
    grammar: The commands.
    phrasebook: The task, the opening and the replies.
    tasks: The names of the sentences that state a task; several only in a mixture.
    replies: The names of the replies.
    has_opening: Whether episodes of one task may start with different text.
    lines: For each line of a reply, the names of the sentences that can fill it.
  """

  def __init__(
    self,
    instructions: str,
    task: Template | str | Mapping[str, Template],
    opening: Template | str | None,
    replies: Mapping[str, Template | str],
    commands: Mapping[str, Template | str],
    help: str | None = None,
    lines: Sequence[Sequence[str]] = (),
  ):
    tasks = task if isinstance(task, Mapping) else {TASK: task}
    for name in {TASK, OPENING} & set(replies):
      raise UsageError(f"The name {name!r} is taken. Give that reply another.")
    self.instructions = instructions.strip()
    self.grammar = Grammar({name: as_template(x) for name, x in commands.items()})
    self._help = self.grammar.help if help is None else help
    self.tasks, self.replies = tuple(tasks), tuple(replies)
    self.has_opening, self.lines = opening is not None, [*lines] or [self.replies]
    sentences = {**tasks, **replies} | ({} if opening is None else {OPENING: opening})
    self.phrasebook = Phrasebook(
      {name: as_template(x) for name, x in sentences.items()},
      tails=dict.fromkeys(tasks, "\n" * self.has_opening),
      lines=lines,
    )

  def extended(
    self,
    instructions: str,
    *,
    replies: Mapping[str, Template | str],
    commands: Mapping[str, Template | str],
    lines: Sequence[Sequence[str]] = (),
    tasks: Mapping[str, Template] | None = None,
    announced: bool = True,
  ) -> "Script":
    """A copy with more text and commands. `lines`, if given, replace the old lines.

    The first message lists the new commands only if they are `announced`.
    """
    old = self.phrasebook.templates
    return Script(
      f"{self.instructions} {instructions}",
      {name: old[name] for name in self.tasks} | dict(tasks or {}),
      old.get(OPENING),
      {name: old[name] for name in self.replies} | dict(replies),
      self.grammar.commands | dict(commands),
      help=None if announced else self._help,
      lines=lines or self.lines * (len(self.lines) > 1),
    )

  def preface(self, note: str = "") -> str:
    """The first message up to the task, with a line about how to answer if given."""
    lines = [self.instructions, self._help, note]
    return "".join(f"{line}\n" for line in lines if line)

  def texts(self) -> list[str]:
    """Text that has every word which the environment can say or understand."""
    commands = self.grammar.commands
    understood = Phrasebook(commands, {}).phrases if commands else ()
    return [self.preface(), *self.phrasebook.phrases, *understood]
