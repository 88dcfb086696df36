"""Adapters for text environments with Gymnasium's interface, including GEM's."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

from arl_jax._utils import imports
from arl_jax._utils.strings import truncate_middle
from arl_jax.errors import UsageError, unknown
from arl_jax.hosted.base import Step, Task, column
from arl_jax.suite.adapters import shared

# These run the model's text as code, outside the sandbox.
_GEM_REFUSED = {
  "gem.envs.reasoning_gym": "reasoning_gym",
  "gem.envs.code_env": "code",
}


class GymText(shared.Seeded):
  """Play any Gymnasium environment whose observations and actions are text.

  Args:
    id: Its registered id, or `module:id` to import the module that registers it.
    kwargs: Arguments for its constructor.
    instructions: Text that goes before the first observation.
    observation_key: Where the text is, if observations are dictionaries.
    legal_key: Where `info` lists the legal commands, if it does.
    commands: The legal commands, if they are always the same.
    success_return: The return that counts as success, unless `info` has `success`.
    train_tasks: The number of seeds to train on.
    test_tasks: The number of other seeds to test on.
    max_chars: A longer observation is truncated in the middle.
  """

  def __init__(
    self,
    id: str = "",
    kwargs: dict[str, Any] = {},  # noqa: B006
    instructions: str = "",
    observation_key: str = "",
    legal_key: str = "",
    commands: list[str] = [],  # noqa: B006
    success_return: float = 1.0,
    train_tasks: int = 1000,
    test_tasks: int = 200,
    max_chars: int = 2000,
    max_turns: int = 20,
  ):
    self._require()
    if not id:
      raise UsageError("Name the environment to play in the option id.")
    if legal_key and commands:
      raise UsageError("Give either legal_key or commands, not both.")
    super().__init__(train_tasks, test_tasks, max_chars, max_turns)
    self._id, self._kwargs, self._instructions = id, kwargs, instructions
    self._observation_key, self._legal_key = observation_key, legal_key
    self._legal, self._success_return = list(commands), success_return
    self._env: Any = None

  def parse(self, row: Mapping[str, Any]) -> Task:
    seed = str(column(row, "seed"))
    if not seed.isdecimal() or len(seed) > 10 or int(seed) >= 2**32:
      raise UsageError(f"Its seed must be from 0 to 2**32 - 1, not {seed[:20]!r}.")
    return {"seed": int(seed)}

  def reset(self, task: Task, seed: int) -> str:
    if self._env is None:
      try:
        self._env = self._make()
      except (TypeError, ImportError) as error:
        raise UsageError(
          f"Cannot make {self._id}: {error}. Check kwargs, and what it needs installed."
        ) from None
    self._return = 0.0
    text = self._read(*self._env.reset(seed=task["seed"]))
    return f"{self._instructions}\n{text}".strip()

  def step(self, action: str) -> Step:
    observation, reward, terminated, truncated, info = self._env.step(action.strip())
    self._return += float(reward)
    reached = self._return >= self._success_return - 1e-6
    flags = {
      "success": bool(info.get("success", info.get("is_success", reached))),
      "valid": bool(info.get("valid", True)),
    }
    text = self._read(observation, info, last=terminated or truncated)
    return Step(text, float(reward), bool(terminated), bool(truncated), flags)

  def close(self) -> None:
    if hasattr(self._env, "close"):
      self._env.close()
    self._env = None

  def _read(self, observation: Any, info: Mapping[str, Any], last: bool = False) -> str:
    if self._observation_key and isinstance(observation, Mapping):
      if self._observation_key not in observation:
        raise unknown("observation_key", self._observation_key, observation)
      observation = observation[self._observation_key]
    if not isinstance(observation, str):
      raise UsageError(
        f"{self._id} observes {type(observation).__name__}, not text. Wrap it, or "
        "name the text in a dictionary with observation_key."
      )
    if self._legal_key and not last:
      if self._legal_key not in info:
        raise unknown("legal_key", self._legal_key, info)
      self._legal = [str(x) for x in info[self._legal_key]]
    return truncate_middle(observation, self._max_chars)

  def _require(self) -> None:
    imports.require("gymnasium", "gymnasium")

  def _make(self) -> Any:
    import gymnasium

    if os.getcwd() not in sys.path:
      sys.path.append(os.getcwd())
    try:
      # The checker refuses text outside a space's alphabet, which a model may write.
      env = gymnasium.make(self._id, disable_env_checker=True, **self._kwargs)
    except gymnasium.error.Error as error:
      raise UsageError(f"{error} If a module registers it, write module:id.") from None
    space = getattr(env.unwrapped, "action_space", None)
    if isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.Box):
      env.close()
      raise UsageError(
        f"{self._id} takes actions in {space}, not text. Wrap it so that it does."
      )
    return env


class Gem(GymText):
  """Play one of GEM's text environments, such as game:GuessTheNumber-v0-easy."""

  def _require(self) -> None:
    if importlib.util.find_spec("gem") is None:
      raise UsageError(
        "This needs gem. On Python 3.11, in the arl_jax folder, run: pip install "
        '".[gem]" && pip install --no-deps gem-llm==0.1.0'
      )

  def _make(self) -> Any:
    with mock.patch("logging.basicConfig"):  # Importing GEM configures the root logger.
      from gem.envs.registration import ENV_REGISTRY, make

    if self._id not in ENV_REGISTRY:
      raise unknown("GEM id", self._id, ENV_REGISTRY, "gem.print_envs() lists them.")
    module = str(ENV_REGISTRY[self._id].entry_point).partition(":")[0]
    if module in _GEM_REFUSED:
      raise UsageError(
        f"{self._id} would run the model's text outside the sandbox. Use "
        f"--env.name={_GEM_REFUSED[module]} instead."
      )
    return make(self._id, **self._kwargs)

  def _read(self, observation: Any, info: Mapping[str, Any], last: bool = False) -> str:
    # GEM's games show their board only here.
    if info.get("suffix") and isinstance(observation, str) and not last:
      observation = f"{observation.rstrip()}\n{info['suffix']}"
    return super()._read(observation, info, last)
