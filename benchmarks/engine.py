"""Two measurements of the engine alone, on SmolLM2.

  python -m benchmarks.engine --workload=agent --out=growth.json
  python -m benchmarks.engine --workload=answers --questions=FILE --dtype=bfloat16 \\
    --out=gap.json

With `agent` it times the rollout of one group, and of ten such groups in the same pool.
With `answers` it gives `logprob_gap` at the end of a short and of a long context.
"""

import contextlib
import dataclasses
import time
from unittest import mock

import jax
import numpy as np
from absl import app, logging

import arl_jax
from arl_jax.engine.sequence import Request
from arl_jax.engine.session import Session, utilization
from arl_jax.learn.forward import PackedForward
from arl_jax.rollout.base import BatchSpec
from arl_jax.text.framing import Framing
from arl_jax.trajectory import Prefixes
from benchmarks import trainers, uneven, workloads

_POOL, _REPLIES, _REPLY_TOKENS = 8192, 4, 128


def _growth() -> dict[str, dict[str, float]]:
  config, results = uneven.config("agent", 10, "")[0], {}
  batch = dataclasses.replace(config.rollout, cache_tokens=_POOL)
  kind = uneven.rollout(True, [], period=workloads.GROUP_SIZE)
  with mock.patch("arl_jax.run.build.HostedRollout", kind):
    trainer = arl_jax.build(dataclasses.replace(config, rollout=batch))
  snapshot = trainer.init(jax.random.key(0)).snapshot
  with contextlib.closing(trainer.play) as play:
    for groups in (1, 1, 10):  # The first compiles.
      spec, started = (
        BatchSpec(jax.random.key(0), (0,), (0, groups)),
        time.perf_counter(),
      )
      play.start(play.draw_tasks(spec), spec)
      usage = play.finish(snapshot).usage
      seconds = time.perf_counter() - started
      results[f"{groups} groups"] = {"rollout_seconds": seconds, **utilization(usage)}
  return results


def _gaps() -> dict[str, dict[str, float]]:
  """Replies that end at 256 and at 4,096 tokens, to a prompt of many questions."""
  config, results = uneven.config("answers", 1, "")[0], {}
  lengths = dict.fromkeys(("command_tokens", "min_command_tokens"), _REPLY_TOKENS)
  agent = dataclasses.replace(config.agent, **lengths)  # type: ignore[arg-type]
  trainer = arl_jax.build(dataclasses.replace(config, agent=agent))
  policy, engine = trainer.policy, trainer.play.engine
  weights, chat = trainer.init(jax.random.key(0)).weights, policy.actions.chat
  text = "\n\n".join(workloads.questions(str(trainers.QUESTIONS.value), 100))
  ids, (spans,) = Framing(chat).conversation([text], [[""]])
  for size in (256, 4096):
    half, session = (
      (size - _REPLY_TOKENS) // 2,
      Session(engine, engine.weights(weights, 0)),
    )
    prompt = ids[:half] + ids[: spans[0].start][-half:]
    sequences = [session.open(size) for _ in range(_REPLIES)]
    for i, sequence in enumerate(sequences):
      session.ask(sequence, Request(prompt, np.array([0, i], np.uint32)))
    while session.step() is not None:
      pass
    rows = (x.tokens(len(prompt) - 1) for x in sequences)
    tokens = jax.tree.map(lambda *x: np.stack(x), *rows)
    prefix = Prefixes(*map(jax.numpy.array, ([prompt[:-1]], [len(prompt) - 1])))
    with policy.precision():
      score = jax.jit(PackedForward(policy, 512).scores)
      log_probs = score(policy.cast(weights), prefix, tokens).log_prob
    gaps = np.abs(log_probs - tokens.log_prob)[tokens.sampled]
    results[f"{size} tokens"] = {"mean": float(gaps.mean()), "most": float(gaps.max())}
  return results


def main(argv: list[str]) -> None:
  """Takes the measurement that --workload chooses, and writes the result."""
  logging.set_verbosity(logging.WARNING)
  trainers.write(_growth() if trainers.uneven_workload(argv)[0] == "agent" else _gaps())


if __name__ == "__main__":
  app.run(main)
