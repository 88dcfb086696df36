"""Software engineering: fix a bug in a git repository, from a shell."""

import contextlib
import glob
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from arl_jax import sandbox
from arl_jax._utils import imports
from arl_jax.errors import InfrastructureError, UsageError, check_at_least
from arl_jax.hosted.base import HostedEnv, Step, Task, column
from arl_jax.sandbox.commands import shorten
from arl_jax.suite.repository import bugs, patches, workspace
from arl_jax.suite.repository.workspace import Lost, Refused, Workspace

_RULES = """Fix the issue in this repository. Reply with one command:
a shell command, such as: cat -n FILE
edit FILE LINE TEXT, to replace a line
submit, when it is fixed"""
_EDIT = re.compile(r"edit +(\S+) +(\d{1,9})(?:-(\d{1,9}))?(?:[ \n](.*))?", re.DOTALL)
_FENCE = re.compile(r"```\w*\n(.*?)(?:\n```|\Z)", re.DOTALL)
_COMMIT = (
  "git init -q --template= && git add -Af && "
  "git -c user.name=user -c user.email=user@localhost commit -qm base --allow-empty"
)
_MAX_COMMAND = 2**20


class Repository(HostedEnv):
  """Use a shell and edit files in a git repository, until its hidden tests pass.

  Args:
    max_turns: The turn limit. After the last turn, the files are graded as they are.
    repositories: The folder of the clones; by default, the task file's folder.
    venv: A virtual environment with pytest and the repositories' dependencies; by
      default, the trainer's.
    pytest_args: More arguments for the graded run, such as "-p" and a plugin.
    seconds: The time limit of one command.
    test_seconds: The time limit of the graded run.
    output_bytes: A command's output is truncated to this size.
    issue_bytes: The issue's text is truncated to this size.
    memory_mb: The memory limit of the commands. The files get as much again.
  """

  has_answers = False  # Every episode ends in the same `submit`.

  def __init__(
    self,
    max_turns: int = 8,
    repositories: str = "",
    venv: str = "",
    pytest_args: list[str] | None = None,
    seconds: float = 10.0,
    test_seconds: float = 15.0,
    output_bytes: int = 600,
    issue_bytes: int = 2000,
    memory_mb: int = 1024,
  ) -> None:
    check_at_least(1, max_turns=max_turns, test_seconds=test_seconds)
    check_at_least(100, issue_bytes=issue_bytes)
    check_at_least(64, memory_mb=memory_mb)
    self.max_turns, self._repositories = max_turns, os.path.expanduser(repositories)
    self._venv = venv and os.path.abspath(os.path.expanduser(venv))
    self._pytest_args, self._test_seconds = pytest_args or [], test_seconds
    self._issue_bytes, size = issue_bytes, memory_mb * 2**20
    self._limits = sandbox.Limits(seconds, size, output_bytes=output_bytes, disk=size)
    self._workspace: Workspace | None = None
    self._folder = "."
    if not venv:
      imports.require("pytest", "repository")
    elif not glob.glob("lib/*/site-packages/pytest", root_dir=self._venv):
      raise UsageError(
        f"{venv} is not a virtual environment with pytest. Run: python -m venv {venv} "
        f"&& {venv}/bin/pip install pytest"
      )
    imports.program("git", "git")
    sandbox.check()

  def generate(self, test: bool) -> Sequence[Task]:
    return list(bugs.tasks(test))

  def load(self, path: str, columns: Mapping[str, str]) -> Sequence[Task]:
    self._folder = os.path.dirname(os.path.expanduser(path))
    return super().load(path, columns)

  def parse(self, row: Mapping[str, Any]) -> Task:
    row = {key.lower(): value for key, value in row.items()}
    failing = _test_names(column(row, "fail_to_pass"))
    if not failing:
      raise UsageError("Its FAIL_TO_PASS is empty. Name a test that the fix repairs.")
    repo = self._clone(str(column(row, "repo")))
    return {
      "repo": repo,
      "base_commit": workspace.resolve(repo, str(column(row, "base_commit"))),
      "problem_statement": str(column(row, "problem_statement", "prompt")),
      "patch": _patch(row.get("patch")),
      "test_patch": _patch(row.get("test_patch")),
      "fail_to_pass": failing,
      "pass_to_pass": _test_names(row.get("pass_to_pass") or []),
    }

  def _clone(self, name: str) -> str:
    for place in (os.path.expanduser(name), name.replace("/", "__")):
      path = os.path.abspath(os.path.join(self._repositories or self._folder, place))
      if os.path.isdir(path):
        return path
    raise UsageError(
      f"There is no clone of {name} in {os.path.dirname(path)}. Clone it there, or "
      "name the folder of the clones in the option `repositories`."
    )

  def identity(self, task: Task) -> str:
    return task["problem_statement"]

  def reset(self, task: Task, seed: int) -> str:
    self.close()
    self._task, self._turn = task, 0
    if "files" in task:
      self._base = workspace.packed(task["files"])
    else:
      self._base = workspace.snapshot(task["repo"], task["base_commit"])
    self._workspace = Workspace(self._limits, self._venv)
    try:
      self._workspace.ask("put", self._base)
      self._workspace.ask("mark")
      if (done := self._workspace.run(["sh", "-c", _COMMIT], seconds=60)).status:
        raise Refused(done.output)
    except (Lost, Refused) as error:
      raise InfrastructureError(f"The repository was not copied: {error}") from None
    statement = task["problem_statement"].strip().encode(errors="replace")
    issue, _ = shorten(statement, self._issue_bytes)
    return f"{_RULES}\nIssue: {issue}"

  def step(self, action: str) -> Step:
    assert self._workspace, "Call reset first."
    self._turn += 1
    command = action.strip()
    if command.startswith("```") or not re.match(r"edit |.*<<", command):
      command = fenced[1].strip() if (fenced := _FENCE.search(command)) else command
    try:
      step = (
        Step("") if command == "submit" else self._execute(self._workspace, command)
      )
      if command != "submit" and self._turn < self.max_turns:
        return step
      solved = self._solved(self._workspace)
      text = "The tests pass." if solved else "The tests fail."
    except (Lost, Refused):
      step, solved, text = Step(""), False, "The workspace is broken."
    self.close()
    return Step(text, float(solved), True, info=step.info)

  def _execute(self, space: Workspace, command: str) -> Step:
    try:
      if not 0 < len(command) <= _MAX_COMMAND:
        raise Refused("Reply with one shell command, edit or submit.")
      if command.split(maxsplit=1)[0] == "edit":
        if not (edit := _EDIT.fullmatch(command)):
          raise Refused("Write: edit FILE LINE TEXT")
        path, first, last, text = edit.groups("")
        space.ask("edit", path, int(first), int(last or first), text)
        return Step("Edited.")
      done = space.run(["bash", "-c", 'eval "$(cat)"'], command, self._limits.seconds)
    except Refused as error:
      return Step(str(error), info={"valid": False})
    lines = [done.output.rstrip()]
    if done.status:
      lines += ["Out of time." if done.timed_out else f"Exit status {done.status}."]
    text = "\n".join(filter(None, lines)) or "Done."
    return Step(text, info={"valid": done.status != 127})

  def _solved(self, space: Workspace) -> bool:
    changes = space.changes()
    self.close()
    if not changes:
      return False
    with contextlib.closing(Workspace(self._limits, self._venv)) as fresh:
      return patches.solves(
        fresh, self._base, changes, self._task, self._pytest_args, self._test_seconds
      )

  def expert(self) -> str:
    if not (patch := self._task["patch"]):
      raise UsageError("The expert needs solutions. Add a 'patch' to each task.")
    apply = f"git apply <<< {shlex.quote(patch.removesuffix(chr(10)))}"
    commands = self._task.get("commands", [apply])
    return commands[self._turn] if self._turn < len(commands) else "submit"

  def close(self) -> None:
    if self._workspace:
      self._workspace.close()
      self._workspace = None


def _patch(value: Any) -> str:
  return str(value).removesuffix("\n") + "\n" if value else ""


def _test_names(value: Any) -> list[str]:
  with contextlib.suppress(ValueError):
    value = json.loads(value) if isinstance(value, str) else value
  if not isinstance(value, list):
    raise UsageError(
      f"{str(value)[:40]!r} is not a list. Write the tests as a JSON list."
    )
  for name in value:
    if not isinstance(name, str) or not re.match(r"[^-].*\.py::", name):
      raise UsageError(
        f"{str(name)[:60]!r} is not a name that pytest gives. Write it as in "
        "tests/test_a.py::test_b."
      )
  return value
