"""Puts the environment's image at the end of each observation."""

import dataclasses
from typing import Any

import jax

from arl_jax.rollout.actor import ActorParams, ActorState
from arl_jax.rollout.extending import InputHook
from arl_jax.sampling import vectors
from arl_jax.sampling.generation import GenerateInputs
from arl_jax.trajectory import Source


class Images(InputHook):
  """Renders each world, and encodes the image with the model's vision encoder."""

  def __init__(self, *arguments: Any):
    super().__init__(*arguments)
    env, key, params = self.env, jax.random.key(0), self.env.default_params
    jax.eval_shape(lambda: env.render(env.reset_env(key, params)[1].world, params))

  def __call__(
    self, params: ActorParams, state: ActorState, inputs: GenerateInputs
  ) -> tuple[ActorState, GenerateInputs]:
    policy, rows = self.policy, len(inputs.active)
    render = jax.vmap(self.env.render, (0, None))
    images = render(state.env.world, params.start.env_params)
    before, placeholder, after = vectors.frame(policy)
    ids = [placeholder] * vectors.positions(policy)
    image = self.repeated(ids, rows, Source.IMAGE)
    image = dataclasses.replace(image, pixels=vectors.split_pixels(policy, images))
    image = vectors.with_images(policy, params.weights, image, 1)
    head, tail = (self.repeated(x, rows, Source.OBSERVATION) for x in (before, after))
    parts = [(x, x.ids.shape[1]) for x in (head, image, tail)]
    return state, self.inserted(inputs, *parts)
