"""Puts the environment's image at the end of each observation."""

import dataclasses

import jax

from arl_jax.rollout.actor import ActorParams, ActorState
from arl_jax.rollout.extending import InputHook, inserted, repeated
from arl_jax.rollout.layout import Layout
from arl_jax.sampling import vectors
from arl_jax.sampling.generation import GenerateInputs
from arl_jax.sampling.policy import Policy
from arl_jax.trajectory import Source


class Images(InputHook):
  """Renders each world, and encodes the image with the model's vision encoder."""

  name = "images"

  def __init__(self, policy: Policy, layout: Layout):
    self._policy, self._env, self._close = policy, layout.env, layout.binding.close
    env, params = layout.env, layout.env.default_params
    jax.eval_shape(
      lambda key: env.render(env.reset_env(key, params)[1].world, params),
      jax.random.key(0),
    )

  def __call__(
    self, params: ActorParams, state: ActorState, inputs: GenerateInputs
  ) -> tuple[ActorState, GenerateInputs]:
    policy, rows = self._policy, len(inputs.active)
    images = jax.vmap(self._env.render, (0, None))(
      state.env.world, params.start.env_params
    )
    before, placeholder, after = vectors.frame(policy)
    image = repeated(
      policy, [placeholder] * vectors.positions(policy), rows, Source.IMAGE
    )
    image = dataclasses.replace(image, pixels=vectors.split_pixels(policy, images))
    image = vectors.with_images(policy, params.weights, image, 1)
    framed = repeated(policy, before, rows), image, repeated(policy, after, rows)
    parts = [(x, x.ids.shape[1]) for x in framed]
    observation = inserted(policy, inputs.observation, self._close, *parts)
    return state, inputs._replace(observation=observation)
