"""Shows a world as an image, and not as text."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from arl_jax.config.features import VisionConfig
from arl_jax.envs.base import EnvState, TextEnv
from arl_jax.envs.wrapper import AfterStep, Layered, Layers, Passed
from arl_jax.errors import UsageError
from arl_jax.text.grammar import Legal
from arl_jax.text.script import Script
from arl_jax.text.templates import Template, Words

_QUARTERS = ("top left", "top right", "bottom left", "bottom right")
_LOOK, _WHOLE = "pixels/look", -1


class Pixels(Layered):
  """The task and the replies are blank, and `render` has the image that replaces them.

  Its own state is the quarter that `look` has zoomed in on, until the next move. One
  look may come before each move.
  """

  def __init__(self, env: TextEnv, settings: VisionConfig):
    look = {_LOOK: Template("look {quarter}", quarter=Words(*_QUARTERS))}
    commands = look if settings.look else {}
    script = Script(
      f"{env.script.instructions} {env.legend}",
      task="",
      opening=None,
      replies={"picture": "", "invalid": "Invalid."},
      commands=env.script.grammar.commands | commands,
    )
    super().__init__(env, script, commands)
    self._settings, self.max_turns = settings, env.max_turns * (1 + settings.look)

  def init_state(self, inner: EnvState, shown: jax.Array) -> jax.Array:
    return jnp.int32(_WHOLE)

  def translated(self, phrases: jax.Array) -> jax.Array:
    return self.say("picture")

  def legal(self, world: Layers, params: Any) -> Legal | None:
    if not self._settings.look:
      return super().legal(world, params)
    return {**self.legal_inside(world, params, True), _LOOK: world.own == _WHOLE}

  def after_step(self, world: Layers, passed: Passed) -> AfterStep:
    quarter, info = world.own, passed.info
    if self._settings.look:
      info = self.step_info(passed, world.own == _WHOLE, looks=1)
      asked = jnp.where(info["valid"], passed.command.slots[_LOOK]["quarter"], quarter)
      quarter = jnp.where(passed.taken, asked, _WHOLE)
    reply = jnp.where(info["valid"], self.say("picture"), self.say("invalid"))
    return Layers(passed.inner, quarter), reply, passed.inner.ending, info

  def render(self, world: Layers, params: Any) -> jax.Array:
    """`[size, size, 3]` uint8."""
    drawn, size = super().render(world, params), self._settings.size
    if drawn.dtype != jnp.uint8 or drawn.ndim != 3 or drawn.shape[2] != 3:
      raise UsageError(
        f"render() must give uint8[height, width, 3], not {drawn.dtype}"
        f"{list(drawn.shape)}."
      )
    image = _resized(drawn, size)
    if self._settings.look:
      row, column = jnp.divmod(world.own, 2)
      zoomed = _resized(drawn, 2 * size).reshape(2, size, 2, size, 3)[row, :, column]
      image = jnp.where(world.own == _WHOLE, image, zoomed)
    return image * jnp.uint8(not self._settings.blank)

  def expert(self, seen: Sequence[str], said: Sequence[str]) -> str:
    raise UsageError(
      "An expert reads text, and its demonstrations hold no images. With vision.size, "
      "set --demos.steps=0."
    )


def _resized(image: jax.Array, size: int) -> jax.Array:
  method = "nearest" if size >= max(image.shape[:2]) else "linear"
  resized = jax.image.resize(image.astype(jnp.float32), (size, size, 3), method)
  return resized.round().astype(jnp.uint8)
