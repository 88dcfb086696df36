"""MiniWoB++: small tasks on web pages, in a real browser."""

import contextlib
import functools
import importlib.util
import io
import pathlib
import re
import runpy
from collections.abc import Mapping, Sequence
from typing import Any

from arl_jax._utils import imports
from arl_jax.errors import InfrastructureError, UsageError, check_range, unknown
from arl_jax.hosted.base import HostedEnv, Step, Task, column
from arl_jax.suite.miniwob.browser import Browser
from arl_jax.suite.miniwob.experts import EXPERTS
from arl_jax.suite.miniwob.view import MAX_COMMANDS, View

_PAGES = ("click-button", "click-link", "click-option", "enter-text", "login-user")
_FIRST_TEST_SEED = 1_000_000
_MAX_ACTION = 500


class MiniWob(HostedEnv):
  """Click and type on MiniWoB++ pages, in headless Chromium.

  Args:
    pages: Names of MiniWoB++ tasks.
    train_seeds: Training tasks for each page.
    test_seeds: Test tasks for each page.
    text: Whether to show the text between the controls.
    describe: Whether to describe the page in words. If not, only `image` shows it.
  """

  def __init__(
    self,
    pages: list[str] = list(_PAGES),  # noqa: B006
    train_seeds: int = 2000,
    test_seeds: int = 200,
    text: bool = True,
    max_turns: int = 8,
    describe: bool = True,
  ):
    imports.require("miniwob", "web")
    imports.require("selenium", "web")
    self._chromium = imports.program("chromium", "chromium")
    self._chromedriver = imports.program("chromedriver", "chromium-driver")
    if isinstance(pages, str) or not pages:
      raise UsageError("pages must list MiniWoB++ tasks, as in [click-button].")
    for page in pages:
      _url(page)
    check_range("train_seeds", train_seeds, 1, _FIRST_TEST_SEED)
    check_range("test_seeds", test_seeds, 1, _FIRST_TEST_SEED)
    check_range("max_turns", max_turns, 1, _FIRST_TEST_SEED)
    self.pages, self.text, self.max_turns = list(dict.fromkeys(pages)), text, max_turns
    self.train_seeds, self.test_seeds = train_seeds, test_seeds
    self.describe = describe
    self._browser: Browser | None = None

  def generate(self, test: bool) -> Sequence[Task]:
    seeds = range(self.train_seeds)
    if test:
      seeds = range(_FIRST_TEST_SEED, _FIRST_TEST_SEED + self.test_seeds)
    return [{"page": page, "seed": seed} for seed in seeds for page in self.pages]

  def parse(self, row: Mapping[str, Any]) -> Task:
    page, seed = str(column(row, "page")), str(column(row, "seed"))
    _url(page)
    if not re.fullmatch("[0-9]{1,15}", seed):
      raise UsageError(f"Its seed is {seed[:20]!r}. Give a whole number, such as 7.")
    return {"page": page, "seed": int(seed)}

  def reset(self, task: Task, seed: int) -> str:
    self._page = task["page"]
    # Loading is slow, but only the pages with an expert are known to reset fully.
    start = (_url(self._page), task["seed"], self._page in EXPERTS)
    seen = None
    if self._browser:
      with contextlib.suppress(InfrastructureError):
        seen = self._browser.start(*start)
    if seen is None:
      self.close()
      self._browser = Browser(self._chromium, self._chromedriver)
      seen = self._browser.start(*start)
    instruction = seen["instruction"]
    self._fields = seen.get("fields") or _fields(self._page, instruction)
    strings = [*re.findall('"([^"]+)"', instruction), *self._fields.values()]
    self._strings = [x for x in dict.fromkeys(map(str, strings)) if x]
    self._view = View(seen["elements"], self.text)
    page = f"{self._view.describe()}\n" if self.describe else ""
    return f"{instruction}\n{page}{self._view.usage()}"

  def step(self, action: str) -> Step:
    assert self._browser, "Call reset first."
    before = self._view
    readable = len(action) <= _MAX_ACTION and action.strip().isprintable()
    parsed = before.parse(action) if readable else None
    if parsed is None:
      info = {"valid": False, "state": before.describe()}
      return Step(f"No such command or name. {before.usage()}", info=info)
    seen = self._browser.act(*parsed)
    if "reward" in seen:
      won = (seen["reward"] or 0) >= 1
      return Step("Done." if won else "Failed.", float(won), terminated=True)
    self._view = view = View(seen["elements"], self.text)
    text = view.describe(before) if self.describe else "OK."
    if view.usage() != before.usage():
      text += f"\n{view.usage()}"
    return Step(text, info={"state": view.describe()})

  def image(self) -> Any:
    """A screenshot of the instruction and the page: `[210, 160, 3]` uint8."""
    import numpy as np
    from PIL import Image

    assert self._browser, "Call reset first."
    with Image.open(io.BytesIO(self._browser.screenshot())) as picture:
      return np.array(picture.convert("RGB"))

  def legal(self) -> Sequence[str] | None:
    return list(self._view.commands(self._strings))[:MAX_COMMANDS] or None

  def expert(self) -> str:
    if self._page not in EXPERTS:
      raise UsageError(
        f"The page {self._page} has no expert. These do: {', '.join(EXPERTS)}."
      )
    return EXPERTS[self._page](self._view, self._fields)

  def close(self) -> None:
    if self._browser:
      self._browser.close()
      self._browser = None


@functools.cache
def _package() -> pathlib.Path:
  # Importing miniwob would import Gymnasium and NumPy in every worker.
  spec = importlib.util.find_spec("miniwob")
  assert spec and spec.origin
  return pathlib.Path(spec.origin).parent


@functools.cache
def _url(page: str) -> str:
  files = {x.stem: x for x in _package().glob("html/miniwob/*.html")}
  if page not in files:
    hint = f"They are the files in {_package() / 'html/miniwob'}."
    raise unknown("MiniWoB++ page", page, files, hint)
  return files[page].as_uri()


@functools.cache
def _extractors() -> Mapping[str, Any]:
  return runpy.run_path(str(_package() / "fields.py"))["FIELD_EXTRACTORS"]


def _fields(page: str, instruction: str) -> dict[str, str]:
  """The fields of an instruction, if MiniWoB++ has an extractor for the page."""
  try:
    return dict(_extractors()[page](instruction))
  except (KeyError, ValueError):
    return {}
