"""How far does bfloat16 move a gradient, beside the noise of drawing a batch?

  python -m experiments.precision

Draws batches of `smollm2_guess` from the untrained model in float32, and takes each
one's GRPO gradient in both dtypes. The game is the hosted one, whose batch is an input
of the step. A gradient is read as the move of one SGD step at a learning rate of 1.
The bfloat16 gradient includes that dtype's default importance weights, which here are
against the float32 sampler.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from absl import app, flags, logging

import arl_jax
from arl_jax.run.training.jitted_step import JittedStep

_BATCHES = flags.DEFINE_integer("batches", 3, "How many to draw.", lower_bound=2)

_DEFAULT = arl_jax.Config().optim
_SETTINGS = {
  "env.name": "hosted_guess",
  "optim.name": "sgd",
  "optim.learning_rate": 1,
  "optim.clip_norm": 0,
  "optim.b1": _DEFAULT.b1,  # SGD refuses the preset's values.
  "optim.b2": _DEFAULT.b2,
}


@contextlib.contextmanager
def _step(dtype: str) -> Iterator[JittedStep]:
  config = arl_jax.load_config("smollm2_guess", _SETTINGS | {"model.dtype": dtype})
  with contextlib.closing(arl_jax.build(config)) as trainer:
    yield JittedStep(trainer, config)


def _weights(state: Any) -> np.ndarray:
  return np.concatenate([np.ravel(x) for x in jax.tree.leaves(state.params)])


def _gradient(jitted: JittedStep, inputs: tuple[Any, ...]) -> np.ndarray:
  before = _weights(state := jitted.init()).astype(np.float64)
  return before - _weights(jitted.step(state, *inputs)[0])


def _row(name: str, pairs: Any) -> str:
  norm = np.linalg.norm
  each = [(x @ y / norm(x) / norm(y), norm(x - y) / norm(x)) for x, y in pairs]
  cells = (f"{min(x):.3f} to {max(x):.3f}" for x in zip(*each, strict=True))
  return f"| {name} | {' | '.join(cells)} |"


def main(argv: list[str]) -> None:
  """Runs the experiment."""
  if len(argv) > 1:
    raise app.UsageError("Give only flags.")
  logging.set_verbosity(logging.WARNING)
  with _step("float32") as jitted:
    state = jitted.init()
    batches = [
      jitted.feed(state.replace(step=state.step + x))[0] for x in range(_BATCHES.value)
    ]
    batches = [(batches[0][0], *x[1:]) for x in batches]  # The first step's rate.
    exact = [_gradient(jitted, x) for x in batches]
  with _step("bfloat16") as jitted:
    rounded = [_gradient(jitted, x) for x in batches]
  print("| Two gradients | Cosine | Relative difference |\n|---|---|---|")
  print(_row("One batch, in each dtype", zip(exact, rounded, strict=True)))
  print(_row("Two batches, in float32", itertools.combinations(exact, 2)))


if __name__ == "__main__":
  app.run(main)
