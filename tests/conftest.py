"""Settings that JAX needs before it starts, and CI's share of the slow tests."""

import hashlib
import math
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
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
_OWN_CACHE = None
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
  _OWN_CACHE = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()


def pytest_unconfigure():
  if _OWN_CACHE:
    shutil.rmtree(_OWN_CACHE)


def pytest_addoption(parser):
  parser.addoption("--rotate", help="Text, such as a commit, that orders the files.")
  parser.addoption(
    "--deadline", type=float, help="The Unix time to start no test after."
  )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
  """Files with a `slow(first=True)` test lead, and `--rotate` orders the others."""
  if seed := config.getoption("rotate"):
    leading = {x.path for x in items for mark in x.iter_markers("slow") if mark.kwargs}

    def place(item):
      name = f"{seed} {item.path.relative_to(config.rootpath)}"
      return item.path not in leading, hashlib.sha256(name.encode()).digest()

    items.sort(key=place)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
  if time.time() > (item.config.getoption("deadline") or math.inf):
    pytest.skip("past the deadline; another commit's share has it")
