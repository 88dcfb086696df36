"""A plain GRPO step is small enough to read, and needs no optional feature."""

import gc
import pathlib
import pkgutil
import shutil
import subprocess
import sys

import jax
import pytest

import arl_jax
from arl_jax import features

PACKAGE = pathlib.Path(arl_jax.__file__).parent
FEATURES = [
  x.name + ".py" * (not x.ispkg) for x in pkgutil.iter_modules(features.__path__)
]

# Deletes the features in each argument from a copy of the package, imports every other
# module afresh, traces the step, and puts them back.
_WITHOUT = """
import importlib, pathlib, pkgutil, sys
import jax

folder = pathlib.Path("arl_jax/features")
for names in sys.argv[1:]:
  for name in names.split(","):
    (folder / name).rename(name + ".away")
  for module in [x for x in sys.modules if x.startswith("arl_jax")]:
    del sys.modules[module]
  importlib.invalidate_caches()
  import arl_jax, arl_jax.run.cli, arl_jax.run.replay.command, arl_jax.run.training.loop
  assert pathlib.Path(arl_jax.__file__).parent.samefile("arl_jax")
  for module in pkgutil.walk_packages([str(folder)], "arl_jax.features."):
    importlib.import_module(module.name)
  trainer = arl_jax.build(arl_jax.load_config("quickstart"))
  print(names, jax.eval_shape(trainer.step, trainer.layout.abstract)[1]["loss"].shape)
  for name in names.split(","):
    pathlib.Path(name + ".away").rename(folder / name)
"""


def test_a_plain_step_calls_few_files_and_no_feature():
  trainer, called = arl_jax.build(arl_jax.load_config("quickstart")), set()
  jax.clear_caches()  # A cached trace would hide the files behind it.
  gc.collect()  # Or another test's workers may be finalized during the trace.
  sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_filename))
  try:
    jax.eval_shape(trainer.step, trainer.layout.abstract)
  finally:
    sys.setprofile(None)
  files = [x for x in map(pathlib.Path, called) if x.is_relative_to(PACKAGE)]
  assert PACKAGE / "learn" / "step.py" in files
  assert [x for x in files if x.is_relative_to(PACKAGE / "features")] == []
  assert len(files) <= 45
  assert sum(len(x.read_text().splitlines()) for x in files) <= 6500


@pytest.mark.parametrize(
  "removed",
  [
    pytest.param([",".join(FEATURES)], id="all"),
    pytest.param(FEATURES, id="each", marks=pytest.mark.slow(first=True)),
  ],
)
def test_the_plain_step_builds_without_a_feature(removed, tmp_path):
  shutil.copytree(PACKAGE, tmp_path / "arl_jax")
  shutil.copytree(PACKAGE.parent / "configs", tmp_path / "configs")
  command = sys.executable, "-c", _WITHOUT, *removed
  done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
  assert done.stdout.splitlines() == [f"{x} ()" for x in removed], done.stderr
