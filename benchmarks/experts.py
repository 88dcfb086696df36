"""Times an update of 2,048 tokens with 4 of 64 experts, and with a dense MLP as wide.

  python -m benchmarks.experts --out=runs/experts

A layer has the proportions of Qwen3-30B-A3B's, at half its width. The vocabulary is
tiny, so the output head hides nothing. The update includes AdamW on all weights.
"""

import dataclasses
import json
import pathlib
import statistics
import time
from typing import Any

import jax
import numpy as np
from absl import app, flags

import arl_jax
from arl_jax.rollout.blank import Shape
from arl_jax.trajectory import Ending, Source, Support
from experiments import runs

_OUT = flags.DEFINE_string("out", None, "A folder for the table.", required=True)
_STEPS = flags.DEFINE_integer("steps", 5, "Timed updates.", lower_bound=1)

_TOKENS, _ROWS, _WIDTH = 2048, 8, 768
_DENSE = {
  "model_type": "qwen3",
  "vocab_size": 512,
  "hidden_size": 1024,
  "intermediate_size": 4 * _WIDTH,
  "num_hidden_layers": 2,
  "num_attention_heads": 16,
  "num_key_value_heads": 2,
  "head_dim": 128,
}
_EXPERTS = _DENSE | {
  "model_type": "qwen3_moe",
  "num_experts": 64,
  "num_experts_per_tok": 4,
  "moe_intermediate_size": _WIDTH,
  "norm_topk_prob": True,
}


def _batch(trainer: Any) -> Any:
  """Rows of random tokens, whose experts the learner chooses."""
  rng, size = np.random.default_rng(0), _TOKENS // _ROWS + 1
  batch = jax.tree.map(np.array, trainer.play.blank(Shape(1, size)))
  rows, tokens = batch.rows, batch.rows.tokens
  tokens.ids[:] = rng.integers(0, 256, tokens.ids.shape)
  tokens.source[:], tokens.source[:, 0] = Source.SAMPLED, Source.OBSERVATION
  tokens.allowed.support[:], tokens.log_prob[:] = Support.ANY, -np.log(256)
  rows.length[:], rows.episode[:] = size, np.arange(_ROWS)
  batch.episodes.turns[:], batch.episodes.ending[:] = 1, Ending.FAILURE
  batch.turns.rewards["task"][:, 0] = rng.random(_ROWS)
  return batch


def _measure(folder: pathlib.Path, shapes: dict[str, Any]) -> tuple[int, list[float]]:
  folder.mkdir(parents=True, exist_ok=True)
  (folder / "config.json").write_text(json.dumps(shapes))
  model = {"name": str(folder), "random_weights": True, "tokenizer": "builtin"}
  values = {f"model.{x}": y for x, y in model.items()} | {"env.name": "hosted_guess"}
  values |= {"agent.commands": "free", "train.microbatch_tokens": _TOKENS}
  config = arl_jax.load_config(None, values)
  rollout = dataclasses.replace(config.rollout, groups=1, group_size=_ROWS)
  trainer = arl_jax.build(dataclasses.replace(config, rollout=rollout))
  state, batch, seconds = trainer.init(jax.random.key(0)), _batch(trainer), []
  update = jax.jit(trainer.update, donate_argnums=0)
  for _ in range(1 + _STEPS.value):
    started = time.perf_counter()
    state, metrics = jax.block_until_ready(update(state, batch))
    seconds.append(time.perf_counter() - started)
    assert metrics["grad_norm"] > 0
  return sum(x.size for x in jax.tree.leaves(state.params)), seconds[1:]


def main(argv: list[str]) -> None:
  """Runs the benchmark."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  out, rows, dense = pathlib.Path(_OUT.value).absolute(), [], 0.0
  for name, shapes in {"dense": _DENSE, "experts": _EXPERTS}.items():
    weights, seconds = _measure(out / name, shapes)
    dense = dense or statistics.median(seconds)
    figures = statistics.median(seconds), min(seconds), max(seconds)
    rows.append(
      [name, f"{weights:,}", *(f"{x:.2f}" for x in (*figures, figures[0] / dense))]
    )
  runs.write_table(
    out, ["Model", "Weights", "Update, s", "Least", "Most", "Ratio"], rows
  )


if __name__ == "__main__":
  app.run(main)
