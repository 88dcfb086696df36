"""Measures the machine's matrix-multiply rate for each dtype, and its bandwidth."""

import json
import pathlib
import timeit

import jax
import jax.numpy as jnp
from absl import app, flags

from arl_jax.run.system import machine

_OUT = flags.DEFINE_string("out", None, "The JSON file to write.", required=True)


def rate(dtype: str) -> float:
  """The best of several timings. An accelerator needs a larger product to be busy."""
  m, k, n = (2048, 576, 3072) if jax.default_backend() == "cpu" else (8192,) * 3
  a, b = jnp.ones((m, k), dtype), jnp.ones((k, n), dtype)
  product = jax.jit(lambda a, b: jnp.dot(a, b, precision="highest"))
  seconds = timeit.repeat(lambda: product(a, b).block_until_ready(), number=8, repeat=6)
  return 8 * 2 * m * k * n / min(seconds)


def bandwidth() -> float:
  """Bytes a second, in reading a matrix that no cache holds."""
  matrix, total = jnp.ones((2**17, 2**10)), jax.jit(lambda x: x.sum(1))
  seconds = timeit.repeat(lambda: total(matrix).block_until_ready(), number=2, repeat=6)
  return 2 * matrix.nbytes / min(seconds)


def main(_: list[str]) -> None:
  """Writes the rates, the device's kind and the dtype that arl_jax picks for it."""
  result = {dtype: rate(dtype) for dtype in ("float32", "bfloat16")}
  result["bandwidth"] = bandwidth()
  about = {"device": jax.devices()[0].device_kind, "dtype": machine.faster_dtype()}
  pathlib.Path(_OUT.value).write_text(json.dumps(result | about, indent=2) + "\n")


if __name__ == "__main__":
  app.run(main)
