"""The server inside a `Workspace`'s sandbox. Requests and replies are JSON lines."""

import base64
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

_SKIPPED = {".git", "__pycache__", ".pytest_cache"}
_marked: dict[str, bytes] = {}


def put(files: dict[str, tuple[str, str] | None]) -> None:
  """Writes each file from (git mode, base64); `None` deletes. Never follows a link."""
  for path, file in sorted(files.items(), key=lambda item: item[1] is not None):
    folder = os.path.dirname(path) or "."
    if os.path.realpath(folder) != os.path.abspath(folder):
      continue
    with contextlib.suppress(FileNotFoundError):
      os.unlink(path)
    if file is None:
      continue
    os.makedirs(folder, exist_ok=True)
    if file[0] == "120000":
      os.symlink(base64.b64decode(file[1]), path)
      continue
    with open(path, "wb") as out:
      out.write(base64.b64decode(file[1]))
    os.chmod(path, 0o755 if file[0] == "100755" else 0o644)


def _files() -> Iterator[tuple[str, bytes]]:
  for folder, folders, names in os.walk("."):
    folders[:] = set(folders) - _SKIPPED
    for name in names:
      path = os.path.join(folder, name)[2:]
      if os.path.isfile(path) and not os.path.islink(path):
        with open(path, "rb") as file:
          yield path, file.read()


def mark() -> None:
  _marked.update((path, hashlib.sha256(data).digest()) for path, data in _files())


def changes() -> dict[str, tuple[str, str] | None]:
  """The regular files that differ since `mark`, as `put` takes them."""
  found: dict[str, tuple[str, str] | None] = dict.fromkeys(_marked)
  for path, data in _files():
    mode = "100755" if os.access(path, os.X_OK) else "100644"
    found[path] = mode, base64.b64encode(data).decode()
    if _marked.get(path) == hashlib.sha256(data).digest():
      del found[path]
  return found


def run(argv: list[str], stdin: str, seconds: float, keep: int) -> tuple[Any, str]:
  """A program's status, or `None` if it ran out of time, and the ends of its output."""
  with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output:
    given.write(stdin.encode(errors="replace"))
    given.seek(0)
    child = subprocess.Popen(
      argv, stdin=given, stdout=output, stderr=output, start_new_session=True
    )
    status = None
    with contextlib.suppress(subprocess.TimeoutExpired):
      status = child.wait(seconds)
    with contextlib.suppress(ProcessLookupError):
      os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    size = output.seek(0, os.SEEK_END)
    output.seek(0)
    start = output.read(keep)
    output.seek(max(keep, size - keep))
    return status, (start + output.read(keep)).decode(errors="replace")


def edit(path: str, first: int, last: int, text: str) -> None:
  """Replaces lines `first` to `last`, counted from 1, with `text`."""
  if not os.path.isfile(path):
    raise ValueError(f"There is no file {path}.")
  with open(path, "rb") as file:
    lines = file.readlines()
  if not 1 <= first <= last <= len(lines) + 1:
    raise ValueError(f"{path} has lines 1 to {len(lines)}.")
  lines[first - 1 : last] = [f"{text}\n".encode(errors="replace")] if text else []
  with open(path, "wb") as file:
    file.writelines(lines)


def main() -> None:
  os.mkdir("repo")
  os.chdir("repo")
  os.environ["PATH"] = os.pathsep.join([*sys.argv[1:], os.environ["PATH"]])
  os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
  os.environ["PYTHONPATH"] = f"{os.getcwd()}:{os.getcwd()}/src"
  known: dict[str, Any] = {x.__name__: x for x in (put, mark, changes, run, edit)}
  for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
      reply = {"value": known[name](*arguments)}
    except (OSError, ValueError) as error:
      reply = {"error": str(error)}
    print(json.dumps(reply), flush=True)


if __name__ == "__main__":
  main()
