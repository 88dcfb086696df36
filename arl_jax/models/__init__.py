"""The model interface, and one decoder for all the supported families."""

from arl_jax.models.architecture import Architecture
from arl_jax.models.decoder import Decoder
from arl_jax.models.factories import pretrained, tiny
from arl_jax.models.interface import Model
from arl_jax.models.modules import Options
from arl_jax.models.saving import export

__all__ = [
  "Architecture",
  "Decoder",
  "Model",
  "Options",
  "export",
  "pretrained",
  "tiny",
]
