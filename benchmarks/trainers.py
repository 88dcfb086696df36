"""The flags and the result that the benchmarked trainers have in common.

A result holds `step_seconds` and `rollout_seconds` (an entry a step, the first
included), `peak_memory_bytes` (the accelerator's, or else resident memory),
`sampled_tokens` and `context_tokens` (in one step; the context is every token of every
episode), and `versions`. In an uneven workload, the counts too have an entry a step.
"""

import dataclasses
import json
import pathlib
import resource
import sys
from typing import Any

from absl import app, flags

from benchmarks import workloads

WORKLOAD = flags.DEFINE_enum(
  "workload",
  "speed_short",
  [*workloads.WORKLOADS, *workloads.UNEVEN],
  "The work in a step.",
)
_SIZE = flags.DEFINE_list("size", None, "Groups and turns, in place of the workload's.")
MODEL = flags.DEFINE_string(
  "model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub name or a folder."
)
RANDOM_WEIGHTS = flags.DEFINE_bool("random_weights", False, "Read only config.json.")
DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "For compute.")
STEPS = flags.DEFINE_integer("steps", 3, "Steps to run.", lower_bound=1)
QUESTIONS = flags.DEFINE_string("questions", None, "GSM8K's train.jsonl, for answers.")
CACHE = flags.DEFINE_string("cache", "", "JAX's compilation cache; empty for none.")
_OUT = flags.DEFINE_string("out", None, "The JSON file to write.", required=True)


def workload(argv: list[str]) -> workloads.Workload:
  """The workload that the flags name."""
  if len(argv) > 1 or WORKLOAD.value in workloads.UNEVEN:
    raise app.UsageError(
      f"Give only flags, and a --workload of {[*workloads.WORKLOADS]}."
    )
  named = workloads.WORKLOADS[WORKLOAD.value]
  groups, turns = map(int, _SIZE.value or (named.groups, named.turns))
  return dataclasses.replace(named, groups=groups, turns=turns)


def uneven_workload(argv: list[str]) -> tuple[str, int]:
  """The name of the uneven workload that the flags name, and its groups."""
  if len(argv) > 1 or WORKLOAD.value not in workloads.UNEVEN:
    raise app.UsageError(f"Give only flags, and a --workload of {workloads.UNEVEN}.")
  if WORKLOAD.value == "answers" and not QUESTIONS.value:
    raise app.UsageError("answers needs GSM8K's train.jsonl, in --questions.")
  return WORKLOAD.value, int(_SIZE.value[0]) if _SIZE.value else workloads.GROUPS


def peak_resident_bytes() -> int:
  """The most memory that this process has held."""
  unit = 1 if sys.platform == "darwin" else 1024
  return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def write(result: dict[str, Any]) -> None:
  """Writes the result to --out."""
  out = pathlib.Path(_OUT.value)
  out.parent.mkdir(parents=True, exist_ok=True)
  out.write_text(json.dumps(result, indent=2) + "\n")
