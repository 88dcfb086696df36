"""Settings that JAX needs before it starts, and CI's share of the slow tests."""

import hashlib
import os
import shutil
import tempfile
import time
from importlib import metadata

import pytest

os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
_FLAGS = [
  "--xla_force_host_platform_device_count=8",
  # Tests spend their time compiling, and these two make that several times faster.
  "--xla_backend_optimization_level=0",
  "--xla_cpu_use_fusion_emitters=false"
  * metadata.version("jaxlib").startswith("0.10."),
]
os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, os.environ.get("XLA_FLAGS", "")])
# One compilation cache for all the processes of a test run, and not the user's own.
_OWN_CACHE = None
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
  _OWN_CACHE = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()


def pytest_unconfigure():
  if _OWN_CACHE:
    shutil.rmtree(_OWN_CACHE)


def pytest_addoption(parser):
  parser.addoption("--rotate", help="Text, such as a commit, that orders the files.")
  parser.addoption(
    "--deadline", type=float, help="The Unix time after which only promises start."
  )


def pytest_collection_modifyitems(config, items):
  """Files with a promise come first, and the others in the order of `--rotate`."""
  if seed := config.getoption("rotate"):
    promised = {x.path for x in items if x.get_closest_marker("promise")}

    def place(item):
      name = f"{seed} {item.path.relative_to(config.rootpath)}"
      return item.path not in promised, hashlib.sha256(name.encode()).digest()

    items.sort(key=place)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
  deadline = item.config.getoption("deadline")
  if deadline and time.time() > deadline and not item.get_closest_marker("promise"):
    pytest.skip("past the deadline; another commit's share has it")
