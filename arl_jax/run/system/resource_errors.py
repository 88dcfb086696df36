"""Turns disk-full, permission and out-of-memory (OOM) errors into clear messages."""

import contextlib
import errno
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from arl_jax.errors import UsageError, first_line

LESS_MEMORY = (
  "To avoid running out of memory, shrink the weights and optimizer state with "
  "--model.lora_rank=16, --model.frozen_layers, --model.dtype=bfloat16, or "
  "--mesh.fsdp=-1 on several devices. For activations, use --model.remat (gradient "
  "checkpointing), or lower --train.microbatch_tokens, --rollout.groups or "
  "--rollout.context. For a hosted rollout, lower --rollout.cache_tokens. "
  "`arl-jax train --dry_run` breaks down the memory use. A saved run keeps its model "
  "and its batch size, so change those in a new --workdir."
)

# Libraries in C++ and Rust pass on the system's message, and not its errno.
_NO_SPACE = [os.strerror(x) for x in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_BAD_PATH = errno.EACCES, errno.EROFS, errno.EISDIR, errno.ENOTDIR, errno.EEXIST
_NO_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|Out of memory|Cannot allocate memory")
_CACHE = re.compile(r"Error (reading|writing) persistent compilation cache entry")


@contextlib.contextmanager
def explained() -> Iterator[None]:
  """Re-raises those three kinds of error as a `UsageError`, with their notes.

  A compilation cache error is not fatal, and is printed only once.
  """
  show, printed = warnings.showwarning, set()

  def shorten(message: Warning | str, *rest: Any) -> None:
    if not (found := _CACHE.match(str(message))):
      show(message, *rest)
    elif found[1] not in printed:
      printed.add(found[1])
      print(_about_cache(found[1], str(message)), file=sys.stderr)

  def is_unexplained(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a traceback of the error that is then raised."""
    return not (record.exc_info and _explanation(record.exc_info[1]))

  warnings.showwarning = shorten  # type: ignore[assignment]
  logging.getLogger("absl").addFilter(is_unexplained)
  try:
    yield
  except UsageError:
    raise
  except Exception as error:
    if not (message := _explanation(error)):
      raise
    raise UsageError(" ".join([message, *getattr(error, "__notes__", ())])) from error
  finally:
    warnings.showwarning = show
    logging.getLogger("absl").removeFilter(is_unexplained)


def _explanation(error: BaseException | None) -> str:
  while error is not None:
    text = str(error)
    # First, since tensorstore calls a full disk RESOURCE_EXHAUSTED too.
    if reason := next((x for x in _NO_SPACE if x in text), None):
      name = getattr(error, "filename", None) or "to the disk"
      return f"Could not write {name}: {reason}. Free some space, and try again."
    if isinstance(error, OSError) and error.errno in _BAD_PATH and error.filename:
      return f"Cannot use {error.filename}: {error.strerror}. Fix or change that path."
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
      detail = first_line(error).rstrip(".") or "on the host"
      return f"Memory ran out ({detail}). {LESS_MEMORY}"
    error = error.__cause__
  return ""


def _about_cache(doing: str, warning: str) -> str:
  folder = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
  if doing == "reading":
    return (
      f"The compilation cache in {folder} has an entry that cannot be read, which "
      "costs only time. Delete that folder to fix it."
    )
  return (
    f"Could not write to the compilation cache in {folder} "
    f"({warning.rpartition('Error: ')[2][:100]}), which costs only time. Make room, or "
    "choose another --train.compilation_cache."
  )
