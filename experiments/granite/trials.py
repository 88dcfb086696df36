"""One recipe's folder of runs, and the held-out episodes of its models."""

import inspect
import json
import pathlib
import zlib
from collections.abc import Callable
from typing import Any

import jax
from absl import app, flags

import arl_jax
from arl_jax._utils import imports
from arl_jax.run.evaluating import subjects
from arl_jax.run.storage.folder import differences
from experiments import runs
from experiments.granite import playing, splits
from experiments.granite.playing import Episode
from experiments.granite.recipes import RECIPES

OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)
_DATA = flags.DEFINE_string("data", None, "The datasets' folder.", required=True)
SPLIT = flags.DEFINE_enum("split", "test", splits.NAMES[1:], "Tune on validation.")
_TASKS = flags.DEFINE_integer(
  "tasks", None, "The most held-out tasks, if not the recipe's.", lower_bound=2
)

TEMPERATURES = {"greedy": 0, "sampled": 1}


class Trial:
  """A recipe, with its tasks written into the folder that the flags name.

  Attributes:
    settings: What the preset needs to find its tasks.
    episodes: The folder of the held-out episodes, with a subfolder for each decoding.
  """

  def __init__(self, name: str):
    self.recipe, self.preset = RECIPES[name], f"granite_{name}"
    self.folder = pathlib.Path(OUT.value, name).resolve()
    data = pathlib.Path(_DATA.value).resolve()
    paths = splits.written(self.recipe.split, data, self.folder / "tasks")
    self._check_unchanged(paths)
    self.settings = {"tasks.path": paths["train"]} | self.recipe.settings(data)
    self.settings["tasks.test_path"] = paths["validation"]
    count = _TASKS.value or self.recipe.held_out
    self._test = {"tasks.test_path": paths[SPLIT.value], "eval.episodes": count}
    self.episodes = self.folder / f"{SPLIT.value}{count}"

  def config(self, more: dict[str, Any]) -> arl_jax.Config:
    """The preset on this trial's tasks."""
    return arl_jax.load_config(self.preset, self.settings | more)

  def trained(self, seed: int) -> list[dict[str, Any]]:
    """The metrics of the finished run."""
    workdir = self.folder / f"seed{seed}"
    config = self.config({"workdir": workdir, "seed": seed})
    if not (workdir / "checkpoints" / str(config.train.steps)).exists():
      self.forget(workdir.name)
      arl_jax.train(config)
      jax.clear_caches()  # Or its programs would stay in memory.
    return runs.log(workdir)

  def forget(self, run: str) -> None:
    """Removes the held-out episodes of a run that is about to be trained."""
    for earlier in self.folder.glob(f"*/*/{run}_step*.json"):
      earlier.unlink()

  def before(self, seed: int, decoding: str) -> list[Episode]:
    """The episodes of the model that RL starts from."""
    config = self.config({})
    if not config.demos.steps:
      return self.of_model("before", config.model.name, decoding)
    start = self.folder / f"seed{seed}" / "demos"
    return self.of_model(f"seed{seed}_step0", str(start), decoding)

  def of_model(self, label: str, model: str, decoding: str) -> list[Episode]:
    """The episodes of any model that `model.name` takes."""
    return self._played(
      label,
      decoding,
      lambda test: subjects.untrained(self.config(test | {"model.name": model})),
    )

  def of_run(self, run: str, step: int, decoding: str) -> list[Episode]:
    """The episodes of a checkpoint of the run in a subfolder."""

    def load(test: dict[str, Any]) -> subjects.Subject:
      test = test | {"eval.checkpoint": str(step)}
      return subjects.of_run(subjects.open_run(self.folder / run, test))

    return self._played(f"{run}_step{step}", decoding, load)

  def _played(
    self, label: str, decoding: str, load: Callable[[dict[str, Any]], subjects.Subject]
  ) -> list[Episode]:
    test = self._test | {"eval.temperature": TEMPERATURES[decoding]}
    path = self.episodes / decoding / f"{label}.json"
    return playing.episodes(path, lambda: load(test))

  def _check_unchanged(self, paths: dict[str, str]) -> None:
    """Refuses a folder whose results are of other settings, tasks or agent code."""
    config = arl_jax.load_config(self.preset)
    own = {name: str(x) for name, x, _ in differences(config, arl_jax.Config())}
    if agent := config.env.options.get("run"):
      paths = paths | {"agent": inspect.getfile(imports.load(agent))}
    own |= {name: _checksum(pathlib.Path(x)) for name, x in paths.items()}
    if not (path := self.folder / "recipe.json").exists():
      path.write_text(json.dumps(own, indent=1))
    if changed := {x for x, _ in own.items() ^ json.loads(path.read_text()).items()}:
      raise app.UsageError(
        f"{self.folder} has results from before a change to "
        f"{', '.join(sorted(changed))}. Remove it, or choose another --out."
      )


def _checksum(path: pathlib.Path) -> str:
  files = sorted(path.rglob("*.tw-pddl")) if path.is_dir() else [path]
  return str(zlib.crc32(b"".join(x.read_bytes() for x in files)))
