"""The `arl-jax` program.

Commands import what they need when they run: several hosts must be joined before
anything starts the JAX backend, and importing the environments does.
"""

import inspect
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence

from absl import app, logging
from etils import epath

import arl_jax
from arl_jax.config import flags, sources
from arl_jax.errors import UsageError, unknown
from arl_jax.run.storage.folder import UPKEEP, RunFolder
from arl_jax.run.system import machine, resource_errors

Given = dict[str, str]


def _train(given: Given) -> None:
  """Trains in --workdir; resumes or extends the run that is there."""
  source, dry_run = given.pop("config", None), given.pop("dry_run", "") == "True"
  workdir = given.get("workdir")
  # Flags that only a resume would give, with no run there, mean a mistyped folder.
  only_upkeep = all(name.startswith(UPKEEP) for name in given)
  if (
    source is None
    and workdir
    and ((folder := RunFolder(workdir)).stored() or only_upkeep)
  ):
    config = folder.config(given)
  else:
    config = sources.load_config(source, given)
  machine.prepare(config)
  if dry_run:
    machine.simulate(config)
    from arl_jax.run.training import dry_run as estimates

    print(estimates.describe(config))
  else:
    arl_jax.train(config)


def _eval(given: Given) -> None:
  """Tests the run in --workdir, or an untrained --model.name; writes eval.json."""
  source, workdir = given.pop("config", None), given.get("workdir", "")
  if workdir:  # With only an environment, a folder that has no run is a mistyped one.
    untrained = "model.name" in given and not RunFolder(workdir).stored()
  else:
    untrained = bool({"model.name", "env.name"} & given.keys())
  if source or untrained:
    config = sources.load_config(source, given)
    machine.prepare(config)
    result = arl_jax.evaluate(config)
  else:
    _join_run(given)
    result = arl_jax.evaluate(workdir, given)
  from arl_jax.run.evaluating import evaluation

  if machine.is_leader():
    print(evaluation.describe(result))
    if workdir:
      print(f"Written to {os.path.join(workdir, evaluation.RESULT)}.")


def _compare(given: Given, *runs: str) -> None:
  """Tests the runs RUN RUN... on the same tasks, and compares each with the first."""
  out, workdirs = given.pop("out", ""), _named(given, runs)
  _join_run(given | {"workdir": workdirs[0]})
  from arl_jax.run.evaluating import comparison

  rows = comparison.compare(workdirs, given)
  if machine.is_leader():
    print(comparison.describe(rows))
    if out:
      path = epath.Path(os.path.expanduser(out))
      path.parent.mkdir(parents=True, exist_ok=True)
      path.write_text(json.dumps(rows, indent=2))


def _report(given: Given, *runs: str) -> None:
  """Writes report.html for the run in --workdir, with any more RUN... overlaid."""
  out, workdirs = given.pop("out", ""), _named(given, runs)
  if given:
    raise UsageError(f"report shows runs as they are. Leave --{min(given)} out.")
  from arl_jax.run import report

  print(f"Written to {report.write(workdirs, out)}.")


def _replay(given: Given) -> int:
  """Plays a run's stored episodes again, and fails if anything differs."""
  workdir = _join_run(given)
  from arl_jax.run.replay import command

  replayed = command.replay(workdir, given)
  print(replayed.describe())
  return int(bool(replayed.difference))


def _export(given: Given) -> None:
  """Writes a run's model to --out, for transformers; or else its --episodes."""
  out = given.pop("out", "")
  if "episodes" in given:
    if more := given.keys() - {"workdir", "episodes"}:
      raise UsageError(f"Episodes are exported as stored. Leave --{min(more)} out.")
    from arl_jax.run.commands import episode_export

    count = episode_export.export(given.get("workdir", ""), out, given["episodes"])
    print(f"Exported {count} episodes to {out}.")
    return
  adapter_only = given.pop("adapter_only", "") == "True"
  step = arl_jax.export(_join_run(given), out, given, adapter_only=adapter_only)
  if machine.is_leader():
    print(f"Exported step {step} to {out}.")


def _play(given: Given) -> None:
  """Lets you play an environment, or shows a --player or the run in --workdir."""
  given = {"eval.episodes": "1"} | given
  if "workdir" not in given:
    source, player = given.pop("config", None), given.pop("player", "person")
    config = sources.load_config(source, given)
    from arl_jax.run.commands import playing

    playing.play(config, player)
  elif {"config", "player"} & given.keys():
    raise UsageError("A run has its own config and player. Give them or --workdir.")
  else:
    workdir = _join_run(given)
    from arl_jax.run.commands import playing

    playing.watch(workdir, given)


def _envs(given: Given) -> None:
  """Lists the environments and their options."""
  from arl_jax.envs import registry

  for heading, hosted in (("Compiled:", False), ("\nHosted, in Python:", True)):
    print(heading)
    for name in registry.names(hosted=hosted):
      versioned, factory = registry.resolve(name)
      summary = (inspect.getdoc(factory) or "").partition("\n")[0]
      parameters = inspect.signature(factory).parameters.values()
      options = ", ".join(
        p.name if p.default is p.empty else f"{p.name}={p.default!r}"
        for p in parameters
      )
      print(f"{versioned:<19}{summary}\n{'':<19}Options: {options}")


def _join_run(given: Given) -> str:
  workdir = given.pop("workdir", "")
  machine.prepare(RunFolder(workdir).config(given))
  return workdir


def _named(given: Given, runs: Sequence[str]) -> list[str]:
  """The run in --workdir, and those given as words."""
  return [given.pop("workdir"), *runs] if "workdir" in given else [*runs] or [""]


_COMMANDS: dict[str, Callable[..., int | None]] = {
  "train": _train,
  "eval": _eval,
  "compare": _compare,
  "report": _report,
  "replay": _replay,
  "export": _export,
  "play": _play,
  "envs": _envs,
}


def _usage() -> str:
  commands = [f"  {name:<9}{command.__doc__}" for name, command in _COMMANDS.items()]
  return "\n".join(
    [
      "Usage: arl-jax COMMAND [--flag=value ...]\n",
      *commands,
      f"\nPresets: {', '.join(sources.presets())}",
    ]
  )


def run(argv: Sequence[str]) -> int:
  """Carries out a command line, and returns the exit status."""
  try:
    if {"--help", "-h", "--helpfull", "--helpshort"} & set(argv):
      print(f"{_usage()}\n\nFlags:\n{flags.describe()}")
      return 0
    words, given = flags.parse(argv)
    if not words:
      raise UsageError(f"No command was given. --help lists the flags.\n\n{_usage()}")
    if words[0] not in _COMMANDS:
      raise unknown("command", words[0], _COMMANDS)
    if len(words) > 1 and _COMMANDS[words[0]] not in (_compare, _report):
      raise UsageError(f"Unexpected word {words[1]!r}. Write flags as --name=value.")
    for name, text in (flags.TEXTS | flags.SWITCHES).items():
      owner = text.partition(":")[0]
      if name in given and words[0] not in owner.split(", "):
        raise UsageError(f"--{name} is a flag of {owner}. Leave it out of {words[0]}.")
    with resource_errors.explained():
      return _COMMANDS[words[0]](given, *words[1:]) or 0
  except UsageError as error:
    print(f"Error: {error}", file=sys.stderr)
    return 2
  except KeyboardInterrupt:
    return 128 + signal.SIGINT


def main() -> None:
  """The entry point."""
  # transformers advises installing PyTorch, which nothing here needs.
  os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

  # An ordinary exit, so that the processes of a run take leave of each other.
  signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

  def start(argv: Sequence[str]) -> int:
    logging.set_verbosity(logging.WARNING)
    return run(sys.argv)

  app.run(start, sys.argv[:1])
