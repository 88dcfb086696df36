"""Estimates the memory that a device will need, from shapes alone."""

import jax

from arl_jax.config.root import Config
from arl_jax.run import build
from arl_jax.run.system.memory import in_loading, on_device
from arl_jax.run.training.jitted_step import JittedStep


def memory(config: Config) -> dict[str, int]:
  """Bytes on one device, by use. It compiles the step, but reads no weights."""
  jitted = JittedStep(trainer := build.build(config), config)
  state = jitted.abstract
  needs = jitted.step.lower(state, *jitted.inputs(0)).compile().memory_analysis()
  return {
    "trained weights": on_device(state.params),
    "frozen weights": on_device(state.frozen),
    "reference weights": on_device(state.reference),
    "teacher, reward models, replay": on_device((state.aux_models, state.carried)),
    "optimizer state": on_device(state.opt_state),
    "gradients, cache, activations": needs.temp_size_in_bytes,
    "engine, only in a hosted rollout": trainer.rollout_bytes(),
    "float32 copy, only while loading": in_loading(state),
  }


def describe(config: Config) -> str:
  """`memory` as a table."""
  needs = memory(config)
  *state, in_step, engine, in_loading = needs.values()
  needs["total, at the peak"] = sum(state) + max(in_step, engine, in_loading)
  lines = [f"  {use:<34}{size / 2**30:8.2f} GiB" for use, size in needs.items()]
  platform = jax.default_backend()
  return "\n".join([f"Memory on each device, as compiled for {platform}:", *lines])
