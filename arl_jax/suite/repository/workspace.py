"""An in-memory copy of a repository in a sandbox, and the git snapshot behind it."""

import base64
import functools
import io
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from arl_jax import sandbox
from arl_jax.errors import UsageError
from arl_jax.sandbox.commands import shorten

Files = Mapping[str, Sequence[str] | None]
"""For each path, git's mode and the content in base64, or `None` if it is deleted."""

MAX_BYTES = 2**27
_SLACK_SECONDS = 10


class Refused(Exception):
  """A request failed, for a reason that the agent may be told."""


class Lost(Exception):
  """A command killed the workspace's server, hung it or garbled its replies."""


class Workspace:
  """Runs commands on sandboxed files. Its replies are as untrusted as the commands."""

  def __init__(self, limits: sandbox.Limits, venv: str) -> None:
    self._limits = limits
    script = pathlib.Path(__file__).with_name("_keeper.py").read_text()
    argv, readable = [sys.executable, "-S", "-c", script], []
    if venv:
      argv.append(f"{venv}/bin")
      base = pathlib.Path(venv, "bin/python").resolve().parent.parent
      parts = [pathlib.Path(x, y) for x in (venv, base) for y in ("bin", "lib")]
      readable = [*map(str, parts), f"{venv}/pyvenv.cfg"]
    self._process = sandbox.start(argv, limits=limits, readable=readable)

  def ask(self, *request: Any, seconds: float = 0) -> Any:
    """Calls the function `request[0]` of `_keeper`, with the rest as its arguments."""
    seconds += _SLACK_SECONDS
    try:
      self._process.write(json.dumps(request).encode() + b"\n", seconds)
      reply = json.loads(self._process.read_until(b"\n", seconds, 2**25))
      if "error" in reply:
        raise Refused(str(reply["error"])[:200])
      return reply["value"]
    except (OSError, EOFError, ValueError, LookupError, TypeError) as error:
      raise Lost(type(error).__name__) from None

  def run(
    self, argv: Sequence[str], stdin: str = "", seconds: float = 10, keep: int = 0
  ) -> sandbox.Result:
    """Runs a program at the top of the repository, keeping `keep` bytes of output."""
    keep = keep or self._limits.output_bytes
    match self.ask("run", argv, stdin, seconds, keep, seconds=seconds):
      case [int() | None as status, str(output)]:
        text, cut = shorten(output.encode(errors="replace"), keep)
        return sandbox.Result(
          text, 1 if status is None else status, status is None, cut
        )
    raise Lost("garbled")

  def changes(self) -> Files:
    """The files that differ since the request "mark", with plain relative paths."""
    found = self.ask("changes")
    if not isinstance(found, dict):
      raise Lost("garbled")
    for path, file in found.items():
      match file:
        case None | ["100644" | "100755", str()]:
          if {"", ".", ".."}.isdisjoint(path.split("/")):
            continue
      raise Lost("garbled")
    return found

  def close(self) -> None:
    self._process.close()


def packed(texts: Mapping[str, str]) -> Files:
  """Text files as `Files`."""
  return {
    k: ("100644", base64.b64encode(v.encode()).decode()) for k, v in texts.items()
  }


def _git(repo: str, *words: str, stdin: bytes = b"") -> bytes:
  """Reads the user's own repository, which no agent can reach."""
  env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE")}
  env["GIT_CEILING_DIRECTORIES"] = os.path.dirname(repo)
  argv = ["git", "-C", repo, *words]
  done = subprocess.run(argv, input=stdin, capture_output=True, env=env)
  if done.returncode:
    raise UsageError(done.stderr.decode(errors="replace").strip()[:200])
  return done.stdout


def resolve(repo: str, commit: str) -> str:
  """The full hash of a commit."""
  words = ("rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}")
  try:
    return _git(repo, *words).decode().strip()
  except UsageError as error:
    raise UsageError(
      f"Cannot find the commit {commit!r} in {repo} ({error}). Clone the repository "
      "there with its whole history."
    ) from None


@functools.lru_cache(maxsize=1)
def snapshot(repo: str, commit: str) -> Files:
  """The files of one commit. `git archive` would drop those marked export-ignore."""
  listing = _git(repo, "ls-tree", "-rzl", commit).split(b"\0")[:-1]
  rows = [(*x.split(), path) for x, path in (y.split(b"\t", 1) for y in listing)]
  blobs = [row for row in rows if row[1] == b"blob"]
  if sum(int(row[3]) for row in blobs) > MAX_BYTES:
    raise UsageError(
      f"{repo} has over {MAX_BYTES:,} bytes of files. Use a smaller one."
    )
  names = b"".join(row[2] + b"\n" for row in blobs)
  stream, files = io.BytesIO(_git(repo, "cat-file", "--batch", stdin=names)), {}
  for mode, _, _, size, path in blobs:
    stream.readline()
    data = stream.read(int(size) + 1)[:-1]
    files[os.fsdecode(path)] = mode.decode(), base64.b64encode(data).decode()
  return files
