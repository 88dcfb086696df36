"""What is put to the test: a run's checkpoint, or a model that has had no training."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from arl_jax import envs
from arl_jax.errors import UsageError
from arl_jax.models.interface import Params
from arl_jax.run.building import assembly
from arl_jax.run.configuration import config as configs
from arl_jax.run.configuration.config import Config
from arl_jax.run.evaluating.trials import Contestant, Trials
from arl_jax.run.storage import trained
from arl_jax.run.storage.folder import UPKEEP
from arl_jax.run.storage.trained import Trained
from arl_jax.run.system import machine


class Subject(NamedTuple):
  """The test, and who takes it.

  Attributes:
    trials: Under the conditions that were asked for.
    contestants: One for each seed.
    stored: The config that it was trained with.
  """

  trials: Trials
  contestants: list[Contestant]
  stored: Config


def open_run(workdir: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Trained:
  """A run under other conditions, with its config resolved."""
  run = trained.open_run(workdir, overrides)
  return run._replace(config=assembly.resolve(run.config))


def changes(config: Config, other: Config) -> dict[str, str]:
  """The settings that differ from the other's, unless they change only the rounding."""
  theirs = configs.flatten(other)
  return {
    name: str(value)
    for name, value in configs.flatten(config).items()
    if value != theirs[name] and not name.startswith(UPKEEP)
  }


def of_run(run: Trained) -> Subject:
  """From `open_run`. An aide that the run was not trained with is loaded by name."""
  config, stored = run.config, run.folder.config({})
  anew = {x for x, y in config.test_aides.items() if stored.aides.get(x) != y}
  parts = assembly.parts(config, run.saved, anew=anew, training=False)
  _check_held_out(config, stored, parts.env)
  trials, policy = Trials(config, parts, stored), parts.origin.policy
  aides: dict[str, Params] = {
    role: aide.policy.cast(
      aide.load(jax.random.key(0))
      if role in anew
      else run.weights(aide.policy.model, policy.mesh, role)[0]
    )
    for role, aide in parts.aides.items()
  }
  each = run.weights(policy.model, policy.mesh)
  return Subject(trials, [Contestant(x, aides, run.step) for x in each], stored)


def untrained(config: Config) -> Subject:
  """The model that `model.name` names, as a run without demonstrations would start."""
  machine.prepare(config)
  config = assembly.resolve(config)
  parts = assembly.parts(config, None, training=False)
  trials, contestants = Trials(config, parts, config), []
  for seed in range(config.seed, config.seed + config.seeds):
    key = jax.random.split(jax.random.key(seed))[0]
    aides = {role: x.policy.cast(x.load(key)) for role, x in parts.aides.items()}
    contestants.append(Contestant(parts.origin.load(key), aides, 0))
  return Subject(trials, contestants, config)


def _check_held_out(config: Config, stored: Config, env: Any) -> None:
  """A larger `test_share` would pass training tasks off as held out."""
  ours, theirs = (x.env.options.get("test_share") for x in (config, stored))
  if config.env.name != stored.env.name or ours == theirs:
    return
  before = envs.make(stored.env.name, **stored.env.options)
  if isinstance(before, envs.TextEnv) and env.test_share > before.test_share:
    raise UsageError(
      f"The run held out a test_share of {before.test_share}, so a larger one has "
      "tasks that it trained on. Leave --env.options.test_share out."
    )
