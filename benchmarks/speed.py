"""Times a training step of arl_jax and of its peers, on the same work, one at a time.

  python -m benchmarks.speed --out=runs/speed --trl_python=.venv-trl/bin/python \\
    --questions=gsm8k/train.jsonl

Each measurement is a process of its own, and leaves a JSON file and a log in --out.
One that is there, with the same flags, is not taken again.
"""

import json
import pathlib
import shutil
import statistics
import subprocess
import sys
from typing import Any

from absl import app, flags

from benchmarks import workloads

_OUT = flags.DEFINE_string("out", None, "A folder for the results.", required=True)
_ALL = [*workloads.UNEVEN, *workloads.WORKLOADS]
_WORKLOADS = flags.DEFINE_list("workloads", _ALL, "Which to run.")
_QUESTIONS = flags.DEFINE_string("questions", None, "GSM8K's train.jsonl, for answers.")
_TRL = flags.DEFINE_string("trl_python", None, "A Python that has TRL.")
_TUNIX = flags.DEFINE_string("tunix_python", None, "A Python that has Tunix.")
_TRIMMED = flags.DEFINE_bool(
  "trimmed", False, "Also run TRL patched to compute logits for sampled tokens only."
)
_STEPS = flags.DEFINE_integer("steps", 4, "Steps; the first is not timed.", 2)
_PEER_STEPS = flags.DEFINE_integer(
  "peer_steps", None, "Steps of TRL on answers and agent. A single one is timed.", 1
)
_ROLLOUTS = flags.DEFINE_list(
  "trl_rollouts", "generate,cached,continuous", "TRL's rollouts on answers and agent."
)
_GROWTH = flags.DEFINE_bool("growth", False, "Also time 10 x the episodes and turns.")
_RANDOM_MODEL = flags.DEFINE_enum(
  "random_model",
  None,
  list(workloads.RANDOM_MODELS),
  "Random weights in the shape of Qwen2.5 of this size; it needs no network.",
)
_DTYPE = flags.DEFINE_enum(
  "dtype", None, ["float32", "bfloat16"], "By default the machine's faster one."
)
_GROUPS = flags.DEFINE_integer("groups", None, "Groups, in place of the workload's.", 1)
_PEAK = flags.DEFINE_float(
  "peak_tflops", None, "Compare with this peak rate, not with the measured one."
)

Result = dict[str, Any]


def _measure(
  name: str, python: str, module: str, *arguments: str, cold: pathlib.Path | None = None
) -> Result:
  """Runs a module unless its result is there. `cold` is a cache to empty first."""
  out = pathlib.Path(_OUT.value, f"{name}.json").absolute()
  asked = out.with_suffix(".flags")
  if not (out.exists() and asked.read_text() == "\n".join(arguments)):
    print(f"Measuring {name}...", file=sys.stderr)
    out.unlink(missing_ok=True)
    asked.write_text("\n".join(arguments))
    if cold:
      shutil.rmtree(cold, ignore_errors=True)
    with out.with_suffix(".log").open("w") as log:
      command = [python, "-m", f"benchmarks.{module}", *arguments, f"--out={out}"]
      if subprocess.run(command, stdout=log, stderr=log).returncode:
        sys.exit(f"{name} failed. See {log.name}.")
  return json.loads(out.read_text())


def _model_flags() -> list[str]:
  if not _RANDOM_MODEL.value:
    return []
  folder = pathlib.Path(_OUT.value, _RANDOM_MODEL.value).absolute()
  folder.mkdir(exist_ok=True)
  config = workloads.RANDOM_MODELS[_RANDOM_MODEL.value]
  (folder / "config.json").write_text(json.dumps(config))
  return [f"--model={folder}", "--random_weights"]


def _steady(seconds: list[float]) -> float:
  return statistics.median(seconds[1:] or seconds)


def _peers() -> dict[str, list[str]]:
  """The Python, module and flags of each trainer to compare with."""
  peers = {}
  if _TRL.value:
    peers["TRL, generate"] = [_TRL.value, "trl_baseline", "--rollout=generate"]
    peers["TRL, hand-cached"] = [_TRL.value, "trl_baseline", "--rollout=cached"]
    if _TRIMMED.value:
      peers["TRL, hand-cached, trimmed"] = [*peers["TRL, hand-cached"], "--trim_head"]
  if _TUNIX.value:
    peers["Tunix"] = [_TUNIX.value, "tunix_baseline"]
  return peers


def _compare(name: str, common: list[str], dtype: str) -> list[str]:
  """A table for one workload."""
  work = workloads.WORKLOADS[name]
  groups = _GROUPS.value or work.groups
  common = [*common, f"--workload={name}", f"--size={groups},{work.turns}"]
  steps, cache = f"--steps={_STEPS.value}", pathlib.Path(_OUT.value, "cache").absolute()
  product = sys.executable, "product", *common, f"--cache={cache}"
  # A shared machine's speed drifts, so its rate is measured beside each workload.
  rate = _measure(f"{name}.matmul", sys.executable, "matmul")[dtype]
  rate = _PEAK.value * 1e12 if _PEAK.value else rate
  ours = _measure(f"{name}.arl_jax", *product, steps, cold=cache)
  warm = ""
  if name == "speed_short":
    again = _measure(f"{name}.warm", *product, "--steps=1", "--rollouts=0")
    extra = again["step_seconds"][0] - _steady(ours["step_seconds"])
    warm = f" From the compilation cache, its first step takes {extra:.0f} s extra."
  results = {"arl_jax": ours}
  for label, (python, *command) in _peers().items():
    file = f"{name}.{label.replace(', ', '_').lower()}"
    results[label] = _measure(file, python, *command, *common, steps)

  step = _steady(ours["step_seconds"])
  lines = [
    f"\n| {name} | step s | rollout s | update s | first step +s | peak GB | ratio |",
    "|---|---|---|---|---|---|---|",
  ]
  for label, result in results.items():
    for count in ("sampled_tokens", "context_tokens"):
      if result[count] != ours[count]:
        sys.exit(f"{label} had {result[count]} {count}, and arl_jax {ours[count]}.")
    whole, rollout = _steady(result["step_seconds"]), _steady(result["rollout_seconds"])
    extra, peak = result["step_seconds"][0] - whole, result["peak_memory_bytes"] / 1e9
    figures = " | ".join(f"{x:.3g}" for x in (whole, rollout, whole - rollout))
    lines.append(
      f"| {label} | {figures} | {extra:.0f} | {peak:.1f} | {whole / step:.2f} |"
    )
  update, flops = step - _steady(ours["rollout_seconds"]), ours["flops"]["weights"]
  return [
    *lines,
    f"\narl_jax reaches {3 * flops / update / rate:.0%} of {rate / 1e9:.0f} GFLOP/s in "
    f"the update, and {4 * flops / step / rate:.0%} in the step. "
    f"logprob_gap is at most {ours['logprob_gap']:.1g}.{warm}",
  ]


def _compare_uneven(name: str, common: list[str], dtype: str) -> list[str]:
  """A table for `answers` or `agent`, in seconds for 1,000 sampled tokens."""
  common = [
    *common,
    f"--workload={name}",
    f"--size={_GROUPS.value or workloads.GROUPS}",
  ]
  if name == "answers":
    common.append(f"--questions={pathlib.Path(_QUESTIONS.value or '').absolute()}")
  machine = _measure(f"{name}.matmul", sys.executable, "matmul")
  rate = _PEAK.value * 1e12 if _PEAK.value else machine[dtype]
  ours = _measure(
    f"{name}.arl_jax", sys.executable, "uneven", *common, f"--steps={_STEPS.value}"
  )
  rollouts = [
    max(x["flops"] / rate, x["bytes"] / machine["bandwidth"]) for x in ours["work"]
  ]
  steps = [
    x + 3 * y["flops"] / rate for x, y in zip(rollouts, ours["work"], strict=True)
  ]
  limit = {"step_seconds": steps, "rollout_seconds": rollouts, "peak_memory_bytes": 0}
  results = {"arl_jax": ours, "the limit": ours | limit}
  common += [
    f"--steps={_PEER_STEPS.value or _STEPS.value}",
    f"--framing={ours['framing']}",
  ]
  kinds = "generate", "cached" if name == "agent" else "continuous"
  for kind in (x for x in kinds if _TRL.value and x in _ROLLOUTS.value):
    command = str(_TRL.value), "trl_uneven", f"--rollout={kind}", *common
    results[f"TRL, {kind}"] = result = _measure(f"{name}.trl_{kind}", *command)
    for count in ("sampled_tokens", "context_tokens") * (name == "agent"):
      if result[count][0] != ours[count][0]:
        sys.exit(f"TRL had {result[count][0]} {count}, and arl_jax {ours[count][0]}.")

  def each(result: Result, part: str) -> list[float]:
    both = zip(result[f"{part}_seconds"], result["sampled_tokens"], strict=True)
    return [1000 * seconds / tokens for seconds, tokens in both]

  lines = [
    f"\n| {name} | step s | range | rollout | update | peak GB | ratio |",
    "|---|---|---|---|---|---|---|",
  ]
  for label, result in results.items():
    timed, rollout = each(result, "step"), _steady(each(result, "rollout"))
    label += " (its first step)" * (len(timed) == 1)
    whole, timed = _steady(timed), timed[1:] or timed
    lines.append(
      f"| {label} | {whole:.3g} | {min(timed):.3g} to {max(timed):.3g} | "
      f"{rollout:.3g} | {whole - rollout:.3g} | "
      f"{result['peak_memory_bytes'] / 1e9:.1f} | "
      f"{whole / _steady(each(ours, 'step')):.2f} |"
    )
  shares = [f"{x} {_steady(ours[x]):.2f}" for x in ours if x.endswith("utilization")]
  return [
    *lines,
    f"\nSeconds are for 1,000 sampled tokens, at {rate / 1e9:.0f} GFLOP/s and "
    f"{machine['bandwidth'] / 1e9:.0f} GB/s. arl_jax has "
    f"{', '.join(shares)}, and logprob_gap at most {max(ours['logprob_gap']):.1g}.",
  ]


def _growth(common: list[str]) -> list[str]:
  """A table of how the step's time and memory grow with the work."""
  lines = ["\n| groups x turns | step s | time, ratio | FLOPs, ratio | peak GB |"]
  lines.append("|---|---|---|---|---|")
  first = None
  for groups, turns in (1, 2), (10, 2), (1, 20):
    result = _measure(
      f"growth_{groups}x{turns}",
      sys.executable,
      "product",
      *common,
      f"--size={groups},{turns}",
      f"--steps={_STEPS.value}",
      "--rollouts=0",
    )
    seconds, flops = _steady(result["step_seconds"]), sum(result["flops"].values())
    first = first or (seconds, flops)
    lines.append(
      f"| {groups} x {turns} | {seconds:.3g} | {seconds / first[0]:.1f} | "
      f"{flops / first[1]:.1f} | {result['peak_memory_bytes'] / 1e9:.1f} |"
    )
  return lines


def main(argv: list[str]) -> None:
  """Takes the measurements, and prints them as Markdown tables."""
  if len(argv) > 1 or not set(_WORKLOADS.value) <= set(_ALL):
    raise app.UsageError(f"Give only flags; the workloads are {_ALL}.")
  if "answers" in _WORKLOADS.value and not _QUESTIONS.value:
    raise app.UsageError("answers needs GSM8K's train.jsonl, in --questions.")
  pathlib.Path(_OUT.value).mkdir(parents=True, exist_ok=True)
  machine = _measure("matmul", sys.executable, "matmul")
  dtype = _DTYPE.value or machine["dtype"]
  print(
    f"{machine['device']}: {machine['float32'] / 1e9:.0f} GFLOP/s in float32, "
    f"{machine['bfloat16'] / 1e9:.0f} in bfloat16. Using {dtype}."
  )
  common = [f"--dtype={dtype}", *_model_flags()]
  for name in _WORKLOADS.value:
    compare = _compare_uneven if name in workloads.UNEVEN else _compare
    print("\n".join(compare(name, common, dtype)), flush=True)
  if _GROWTH.value:
    print("\n".join(_growth(common)))


if __name__ == "__main__":
  app.run(main)
