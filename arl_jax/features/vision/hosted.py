"""Brings a hosted environment's images to the size that the agent is shown."""

from typing import Any

from arl_jax.config.features import VisionConfig
from arl_jax.errors import UsageError
from arl_jax.hosted.base import HostedEnv
from arl_jax.hosted.wrapper import Wrapper


class Resized(Wrapper):
  """A worker sends an image with each message only if this is the outermost wrapper."""

  sends_images = True

  def __init__(self, env: HostedEnv, settings: VisionConfig):
    super().__init__(env)
    self._settings = settings

  def image(self) -> Any:
    """`[size, size, 3]` uint8, or `None` for a message without one."""
    import numpy as np  # Most workers never need these.
    from PIL import Image

    if (image := super().image()) is None:
      return None
    image, size = np.asarray(image), self._settings.size
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
      raise UsageError(
        f"image() must give uint8[height, width, 3], not {image.dtype}"
        f"{list(image.shape)}."
      )
    resized = np.asarray(Image.fromarray(image).resize((size, size)))
    return resized * np.uint8(not self._settings.blank)
