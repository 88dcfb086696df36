"""What a confined program may see and use, as a bubblewrap command line."""

import dataclasses
import glob
import math
import os
import secrets
import sys
from collections.abc import Iterator, Sequence

from arl_jax.errors import UsageError

SCRATCH = "/scratch"

_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_SETTINGS = ("alternatives", "ld.so.cache", "ocamlfind.conf*", "python3*")


@dataclasses.dataclass(frozen=True)
class Limits:
  """What a confined program may use.

  Attributes:
    seconds: Wall time, for `run`. A process from `start` has no deadline.
    memory: In bytes, for all of its processes together.
    processes: How many processes and threads at once.
    output_bytes: How much of the output `run` keeps.
    disk: In bytes, for each of the scratch folder, /tmp and /dev/shm.
  """

  seconds: float = 10.0
  memory: int = 2**30
  processes: int = 64
  output_bytes: int = 4096
  disk: int = 2**26

  def __post_init__(self) -> None:
    for name, value in vars(self).items():
      if not 0 < value < math.inf:
        raise UsageError(f"The sandbox's limit on {name} must be above 0, not {value}.")


def unprivileged_user() -> int | None:
  """A random user id to run as if we are root, whom no process limit binds; or `None`.

  The kernel counts processes by user, so each sandbox draws its own id.
  """
  if os.geteuid():
    return None
  with open("/proc/self/uid_map") as ranges:
    count, first = max((int(x[2]), int(x[0])) for x in map(str.split, ranges))
  half = min(count, 2**31) // 2
  # With a single user mapped, this is an ordinary user who is only called root.
  return first + half + secrets.randbelow(half) if half else None


def environment(home: str) -> dict[str, str]:
  """All the variables that a confined program gets."""
  return {
    "PATH": f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin",
    "HOME": home,
    "LANG": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
  }


def _installed() -> Iterator[str]:
  """The system's and Python's files. A whole prefix might be a home folder."""
  link, prefixes = sys.executable, ["/", "/usr", "/usr/local"]
  prefixes += [sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)]
  for prefix in dict.fromkeys(prefixes):
    yield from (os.path.join(prefix, part) for part in (*_PARTS, "pyvenv.cfg"))
  for pattern in _SETTINGS:
    yield from glob.glob(f"/etc/{pattern}")
  while os.path.islink(link):
    link = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
    if not link.startswith(tuple(os.path.join(x, "bin", "") for x in prefixes)):
      yield link


def command(
  limits: Limits, folder: str | None, readable: Sequence[str], user: int | None
) -> list[str]:
  """The arguments of bwrap, up to the program's own."""
  words = ["--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
  words += [f"--unshare-{x}" for x in ("net", "pid", "ipc", "uts", "cgroup-try")]
  words += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
  for path in ("/tmp", "/dev/shm", *([] if folder else [SCRATCH])):
    words += ["--perms", "0777", "--size", str(limits.disk), "--tmpfs", path]
  for path in (*filter(os.path.exists, _installed()), *map(os.path.abspath, readable)):
    # Parent folders that bwrap creates implicitly are closed to other users.
    words += ["--dir", os.path.dirname(path), "--ro-bind", path, path]
  if folder:
    words += ["--bind", folder, SCRATCH]
  words += ["--remount-ro", "/dev", "--remount-ro", "/"]
  if user is None:
    words += ["--unshare-user", "--disable-userns"]
  else:
    words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
  # The shell stays as process 1. It reaps orphans, and keeps the signal that ends the
  # sandbox with its caller, which a change of user would clear. bwrap's own process 1
  # would outlive bwrap, and be left as a zombie in a container.
  words += ["--chdir", "/", "--", "/bin/sh", "-c", '"$@"; exit $?', "sh"]
  if user is not None:
    words += ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    words += ["--inh-caps=-all"]
  # Not the address space, of which OCaml and Java reserve far more than they use.
  words += ["prlimit", f"--data={limits.memory}", f"--fsize={limits.disk}", "--core=0"]
  words += [f"--nproc={limits.processes + (user is None)}", "--"]
  return words
