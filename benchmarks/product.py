"""Times arl_jax on a speed preset, through the ordinary `train`.

Its result also has `flops` and `logprob_gap`.
"""

import importlib.metadata
import json
import pathlib
import tempfile
import time
from typing import Any

import jax
from absl import app, flags, logging

import arl_jax
from benchmarks import trainers, workloads

_ROLLOUTS = flags.DEFINE_integer("rollouts", 2, "Rollouts to time on their own.")


def overrides(workdir: str) -> dict[str, Any]:
  """The settings that the benchmark's flags decide."""
  return {
    "workdir": workdir,
    "model.name": trainers.MODEL.value,
    "model.dtype": trainers.DTYPE.value,
    "model.random_weights": trainers.RANDOM_WEIGHTS.value,
    "model.tokenizer": "builtin" if trainers.RANDOM_WEIGHTS.value else "",
    "train.steps": trainers.STEPS.value,
    "train.compilation_cache": trainers.CACHE.value,
  }


def configured(work: workloads.Workload, workdir: str) -> arl_jax.Config:
  """The preset, with word counts that make the workload under this tokenizer."""
  values = overrides(workdir)
  values |= {"rollout.groups": work.groups, "env.options.turns": work.turns}
  config = arl_jax.load_config(trainers.WORKLOAD.value, values)
  binding = arl_jax.build(config).play.binding
  framed = binding.observation_size + len(binding.chat.end_of_turn)
  missing = {
    "task_words": work.prompt_tokens - binding.prefix_size,
    "opening_words": work.observation_tokens - binding.opening_size,
    "reply_words": work.observation_tokens - framed,
  }
  for name, count in missing.items():
    values[f"env.options.{name}"] = config.env.options[name] + count
  return arl_jax.load_config(trainers.WORKLOAD.value, values)


def forward_flops(model: Any, tokens: Any, sampled: Any, pairs: Any) -> dict[str, int]:
  """Two FLOPs a weight for each token that needs it, and attention's for each pair."""
  a = model.architecture
  layer = a.width * (2 * a.head_dim * (a.heads + a.kv_heads) + 3 * a.mlp_width)
  return {
    "weights": int(2 * (a.layers * layer * tokens + a.vocab_size * a.width * sampled)),
    "attention": int(4 * a.layers * a.heads * a.head_dim * pairs),
  }


def step_flops(work: workloads.Workload, model: Any) -> dict[str, int]:
  """The FLOPs of one forward pass over a step's tokens."""
  row, prompt = work.turns * work.turn_tokens, work.prompt_tokens
  tokens = work.groups * prompt + work.episodes * row
  sampled = work.episodes * work.turns * work.action_tokens
  pairs = work.groups * prompt**2 // 2 + work.episodes * row * (prompt + row // 2)
  return forward_flops(model, tokens, sampled, pairs)


def peak_memory_bytes() -> int:
  """The most memory that the accelerator has held, or else this process."""
  if stats := jax.devices()[0].memory_stats():
    return stats["peak_bytes_in_use"]
  return trainers.peak_resident_bytes()


def main(argv: list[str]) -> None:
  """Runs the workload that the flags name and writes the result."""
  logging.set_verbosity(logging.WARNING)
  work = trainers.workload(argv)
  with tempfile.TemporaryDirectory() as workdir:
    config = configured(work, workdir)
    state = arl_jax.train(config)
    log = pathlib.Path(workdir, "metrics.jsonl").read_text()
  lines, peak = [json.loads(line) for line in log.splitlines()], peak_memory_bytes()

  # A step is one program, so its rollout is timed as a second one.
  learner, rollout_seconds = arl_jax.build(config), []
  if _ROLLOUTS.value:
    rollout = jax.jit(learner.rollout).lower(state).compile()
    for _ in range(_ROLLOUTS.value):
      started = time.perf_counter()
      jax.block_until_ready(rollout(state))
      rollout_seconds.append(time.perf_counter() - started)
  result = {
    "step_seconds": [line["step_seconds"] for line in lines],
    "rollout_seconds": rollout_seconds,
    "peak_memory_bytes": peak,
    "sampled_tokens": lines[-1]["sampled_tokens"],
    # Each episode also ends in a forced stop token, which the model never reads.
    "context_tokens": lines[-1]["context_tokens"] - work.episodes,
    "logprob_gap": max(line["logprob_gap"] for line in lines),
    "flops": step_flops(work, learner.play.policy.model),
    "versions": {"jax": importlib.metadata.version("jax")},
  }
  trainers.write(result)


if __name__ == "__main__":
  app.run(main)
