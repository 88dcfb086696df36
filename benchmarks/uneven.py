"""Times arl_jax on `answers` or `agent`, through the ordinary `train`.

Its result also has each step's utilization, and the work that its limits follow from.
"""

import importlib.metadata
import json
import pathlib
import random
import tempfile
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from absl import app, logging

import arl_jax
from arl_jax.engine import sizes
from arl_jax.rollout.base import Snapshot
from arl_jax.rollout.hosted import HostedBatch, HostedRollout
from arl_jax.rollout.playing import Steering
from arl_jax.sampling.generation import NextToken
from arl_jax.sampling.policy import Policy
from arl_jax.text.framing import Framing
from arl_jax.trajectory import Source, Trajectory
from benchmarks import product, trainers, uneven_envs, workloads

_METRICS = (
  *("step_seconds", "rollout_seconds", "sampled_tokens", "context_tokens"),
  *("token_utilization", "update_token_utilization", "cache_utilization"),
  *("recomputed_tokens", "logprob_gap"),
)


class _Held(Steering):
  """Ends each reply at the workload's length. The policy itself may not stop sooner."""

  def __init__(self, policy: Policy, period: int):
    self._period = period
    self._stop, self.choose = policy.actions.chat.end_of_turn[-1], self._sample

  def given(self, place: int, turn: int) -> list[int]:
    return [-1] * workloads.episode(place % self._period).replies[turn] + [self._stop]

  def _sample(self, given: jax.Array, token: NextToken) -> Any:
    stop, (ids, log_prob) = given[jnp.arange(len(given)), token.place], token.sample()
    source = jnp.where(stop < 0, Source.SAMPLED, Source.FORCED)[:, None]
    return jnp.where(stop < 0, ids, stop), log_prob * (stop < 0), source


def rollout(held: bool, work: list[dict[str, int]], period: int) -> Any:
  """A rollout class that notes each batch's `work`.

  It may be `held` to the lengths of `agent`, which repeat after `period` episodes.
  """

  class Measured(HostedRollout):
    def __init__(self, policy: Policy, *arguments: Any):
      everything: Any = *arguments, _Held(policy, period) if held else None
      super().__init__(policy, *everything)

    def finish(self, snapshot: Snapshot) -> HostedBatch:
      batch = super().finish(snapshot)
      children = psutil.Process().children(recursive=True)
      workers = sum(x.memory_full_info().pss for x in children)
      work.append(_work(self.policy, batch.trajectory) | {"worker_bytes": workers})
      return batch

    def _key_data(self, key: jax.Array, first: int) -> list[jax.Array]:
      *keys, chance = super()._key_data(key, first)
      numbers = jnp.arange(len(chance), dtype=chance.dtype) % period
      return [*keys, chance.at[:, 0].set(2 * numbers)]

  return Measured


def _work(policy: Policy, batch: Trajectory) -> dict[str, int]:
  """The FLOPs of one forward pass, and the fewest bytes that decoding must read."""
  model, sampled = sizes.of(policy), np.asarray(batch.rows.tokens.sampled)
  prompts, rows = (np.int64(x.length) for x in (batch.prefixes, batch.rows))
  before: Any = np.repeat(prompts, np.size(rows) // np.size(prompts))
  pairs = np.sum(prompts**2 // 2) + np.sum(rows * (before + rows // 2))
  flops = product.forward_flops(
    policy.model, prompts.sum() + rows.sum(), sampled.sum(), pairs
  )
  cached = np.sum(sampled * (before[:, None] + np.arange(sampled.shape[1])))
  read = sampled.sum(1).max() * model.weight_bytes + cached * model.token_bytes
  return {"flops": sum(flops.values()), "bytes": int(read)}


def _framing(config: arl_jax.Config) -> tuple[int, int, int]:
  """The tokens before the first message, in the prompt, and around a later one."""
  play = arl_jax.build(config).play
  chat, framing = play.policy.actions.chat, Framing(play.policy.actions.chat, "", 99)
  prompt = framing.first(play.env.tasks.train[0]["prompt"], ())
  head = chat.vocabulary.encode_start(chat.head)
  return len(head), len(prompt), len(framing.later("")[0])


def config(name: str, groups: int, workdir: str) -> tuple[arl_jax.Config, int]:
  """The workload under this tokenizer, and the template's tokens around a message."""

  def load(**agent: Any) -> arl_jax.Config:
    return arl_jax.load_config(
      None, values | {f"agent.{x}": y for x, y in agent.items()}
    )

  values = product.overrides(workdir) | {
    "env.name": f"benchmarks.uneven_envs:{name.title()}",
    "agent.commands": "free",
    "rollout.groups": groups,
    "rollout.group_size": workloads.GROUP_SIZE,
    "optim.learning_rate": 1e-6,
    "train.checkpoint_every": 0,
    "train.episodes_every": 0,
  }
  if name == "answers":
    values["env.options"] = {"path": trainers.QUESTIONS.value, "count": groups}
    return load(command_tokens=workloads.ANSWER_TOKENS), 0
  most = workloads.REPLY.most + 1
  values |= {"agent.command_tokens": most, "agent.min_command_tokens": most}
  values["env.options"] = {"task_words": 1}
  head, prompt, framing = _framing(load(system=workloads.WORDS[0]))
  values["env.options"] = {"task_words": 1 + workloads.TASK_TOKENS - (prompt - head)}
  system = uneven_envs.words(1 + workloads.SYSTEM_TOKENS - head, random.Random(0))
  return load(system=system), framing


def main(argv: list[str]) -> None:
  """Runs the workload that the flags name and writes the result."""
  logging.set_verbosity(logging.WARNING)
  name, groups = trainers.uneven_workload(argv)
  work: list[dict[str, int]] = []
  with tempfile.TemporaryDirectory() as workdir:
    settings, framing = config(name, groups, workdir)
    kind = rollout(name == "agent", work, groups * workloads.GROUP_SIZE)
    with mock.patch("arl_jax.run.build.HostedRollout", kind):
      arl_jax.train(settings)
    log = pathlib.Path(workdir, "metrics.jsonl").read_text()
  lines = [json.loads(line) for line in log.splitlines()]
  result = {name: [line[name] for line in lines] for name in _METRICS}
  workers = max(x["worker_bytes"] for x in work) * (jax.default_backend() == "cpu")
  trainers.write(
    result
    | {
      "work": work,
      "framing": framing,
      "peak_memory_bytes": product.peak_memory_bytes() + workers,
      "versions": {"jax": importlib.metadata.version("jax")},
    }
  )


if __name__ == "__main__":
  app.run(main)
