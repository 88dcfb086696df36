"""The command line: one absl flag for each field of the config."""

import dataclasses
import inspect
import textwrap
from collections.abc import Sequence

from absl import flags

from arl_jax.config import sources
from arl_jax.config.root import FIELDS, SECTIONS
from arl_jax.errors import UsageError

SWITCHES = {
  "dry_run": "train: print the memory that a device needs, without loading weights.",
  "adapter_only": "export: write only the LoRA adapters, in PEFT's format.",
}
TEXTS = {
  "config": "train, eval, play: a preset's name or a YAML file. A run needs none.",
  "player": "play: 'person', which is the default, 'expert' or 'random'.",
  "out": "export, report, compare: the folder or the file to write.",
  "episodes": "export: write the stored episodes, not the model; 'chat' or 'tfds'.",
}


def parse(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
  """The words of a command line, and the text of each flag that it gives.

  Flags of absl itself, such as --flagfile and --verbosity, are acted on and left out.

  >>> parse(["arl-jax", "train", "--model.remat", "false", "--env.options.size=5"])
  (['train'], {'model.remat': 'False', 'env.options.size': '5'})
  """
  ours = flags.FlagValues()
  try:
    arguments = ours.read_flags_from_files(argv[1:])
    switches = [*SWITCHES, *(name for name in FIELDS if FIELDS[name].type is bool)]
    named = [argument.lstrip("-").partition("=")[0] for argument in arguments]
    options = [name for name in named if name.startswith(sources.ENTRIES)]
    for name in switches:
      flags.DEFINE_boolean(name, None, "-", flag_values=ours)
    for name in dict.fromkeys([*TEXTS, *FIELDS, *options]):
      if name not in switches:
        flags.DEFINE_string(name, None, "-", flag_values=ours)
    rest = ours([argv[0], *_attach(arguments, switches)], known_only=True)
    words = flags.FLAGS(rest)[1:]
  except flags.UnrecognizedFlagError as error:
    raise sources.unknown_setting("flag", error.flagname, *TEXTS, *SWITCHES) from None
  except flags.Error as error:
    raise UsageError(f"{error}. Write flags as --name=value.") from None
  return words, {name: str(ours[name].value) for name in ours if ours[name].present}


def _attach(arguments: Sequence[str], switches: Sequence[str]) -> list[str]:
  """Joins `--switch false`, which absl would read as true; refuses a flag left bare."""
  joined: list[str] = []
  for argument in arguments:
    if joined and joined[-1].lstrip("-") in switches:
      if argument.lower() in ("true", "false", "1", "0"):
        joined[-1] += f"={argument}"
        continue
    elif joined and joined[-1].startswith("--") and argument.startswith("--"):
      bare = joined[-1][2:]
      if "=" not in bare and (
        bare in FIELDS | TEXTS or bare.startswith(sources.ENTRIES)
      ):
        raise UsageError(f"--{bare} needs a value, as in --{bare}=VALUE.")
    joined.append(argument)
  return joined


def describe() -> str:
  """Every flag, with its help and default."""
  lines = [_entry(f"--{name}", text) for name, text in (TEXTS | SWITCHES).items()]
  sections = dict(SECTIONS)
  for name, field in FIELDS.items():
    if section := sections.pop(name.partition(".")[0], None):
      lines.append("\n" + inspect.cleandoc(section.__doc__).splitlines()[0])
    text = field.metadata["help"]
    if field.metadata["choices"]:
      text += f" One of: {', '.join(field.metadata['choices'])}."
    if field.metadata["pluggable"]:
      text += " Or your own, as module:function."
    if field.default not in ("", (), dataclasses.MISSING):
      text += f" (default: {field.default})"
    lines.append(_entry(f"--{name}", text))
  return "\n".join(lines)


def _entry(flag: str, text: str) -> str:
  return textwrap.fill(
    text, 88, initial_indent=f"  {flag:<27} ", subsequent_indent=" " * 30
  )
