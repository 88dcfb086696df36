"""The maths library as a whole: reference values, imports and the manual's example."""

import inspect
import re
import runpy
import subprocess
import sys

import pytest
import resources

from arl_jax import advantages, losses

PAGE = resources.ROOT / "docs" / "reference" / "losses.md"


def python(*args):
  done = subprocess.run([sys.executable, *args], capture_output=True, text=True)
  assert done.returncode == 0, done.stdout + done.stderr
  return done.stdout


def test_agrees_with_verl_trl_and_gigpo(monkeypatch):
  # Each case is a tiny program, so nearly all the time goes to compiling.
  monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
  output = python(resources.shared("oracle") / "check.py")
  assert re.fullmatch(r"(\d+)/\1 cases agree\n", output)


def test_import_is_light_and_starts_no_backend():
  python(
    "-c",
    """
import sys
import arl_jax.advantages, arl_jax.losses
from jax._src import xla_bridge
loaded = {name.partition(".")[0] for name in sys.modules}
heavy = loaded & {"flax", "gymnax", "orbax", "transformers"}
assert not heavy, heavy
assert not xla_bridge.backends_are_initialized()
""",
  )


@pytest.mark.parametrize("module", [advantages, losses])
def test_public_functions_are_exported_and_documented(module):
  functions = dict(inspect.getmembers(module, inspect.isfunction))
  assert [name for name in functions if name[0] != "_"] == module.__all__
  for name in module.__all__:
    assert ">>>" in functions[name].__doc__
    assert f"| `{name}` |" in PAGE.read_text(encoding="utf-8")


def test_the_manuals_training_loop_learns(tmp_path):
  (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)
  script = tmp_path / "example.py"
  script.write_text(code, encoding="utf-8")
  history = runpy.run_path(str(script))["history"]
  assert history[0] < 0.4
  assert min(history[-5:]) > 0.9
