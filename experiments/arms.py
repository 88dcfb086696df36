"""The arms of the capability experiments: trained once, then tried in several ways."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

import jax

import arl_jax
from experiments import runs


class Arm:
  """A preset with some changes, trained for several seeds in a folder of its own."""

  def __init__(self, folder: pathlib.Path, preset: str, overrides: Mapping[str, Any]):
    self.folder = folder
    self.config = arl_jax.load_config(preset, {**overrides, "workdir": folder})
    arl_jax.train(self.config)  # Which returns at once if the run is complete.
    jax.clear_caches()

  @property
  def start(self) -> dict[str, Any]:
    """Overrides that begin another arm from this one's demonstrations."""
    return {"model.name": self.folder / "demos", "demos.steps": 0}

  @property
  def cost(self) -> str:
    """A cell: a seed's turns in RL, with those of copies; and its episodes' tokens."""
    lines, kinds = (
      runs.log(self.folder),
      ("turns", "cost/simulations", "cost/forked_turns"),
    )
    turns = sum(x["episodes"] * x.get(kind, 0) for x in lines for kind in kinds)
    tokens = sum(x["context_tokens"] for x in lines)
    return f"{turns / 1e3:.0f}k turns, {tokens / 1e6:.1f}M tokens"

  def tried(self, **conditions: Any) -> dict[str, Any]:
    """Its evaluation. `search__simulations` stands for `--search.simulations`."""
    return tried(self.folder, **conditions)

  def before_rl(self, **conditions: Any) -> dict[str, Any]:
    """The evaluation of the model that its demonstrations left."""
    return tried(self.folder / "demos", eval__episodes=2000, **conditions)


def tried(folder: pathlib.Path, **conditions: Any) -> dict[str, Any]:
  """A run's evaluation, which is kept in its folder."""
  overrides = {name.replace("__", "."): x for name, x in conditions.items()}
  path, name = folder / "tried.json", json.dumps(overrides, sort_keys=True)
  kept = json.loads(path.read_text()) if path.exists() else {}
  if name not in kept:
    kept[name] = arl_jax.evaluate(folder, overrides)
    path.write_text(json.dumps(kept))
    jax.clear_caches()
  return kept[name]


def success(result: Mapping[str, Any]) -> str:
  """A cell: the mean, and its interval over tasks and seeds."""
  return "{:.3f} ({:.2f} to {:.2f})".format(result["success"], *result["success_ci"])


def gain(result: Mapping[str, Any], other: Mapping[str, Any]) -> str:
  """A cell: the difference in success, with seeds paired."""
  return runs.mean(runs.by_seed(result, "success") - runs.by_seed(other, "success"), 3)
