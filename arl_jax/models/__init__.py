"""The model interface, and one decoder for the Llama, Qwen2 and Qwen3 families."""

from arl_jax.models.architecture import Architecture
from arl_jax.models.decoder import Decoder
from arl_jax.models.factories import pretrained, tiny
from arl_jax.models.interface import Model
from arl_jax.models.network import Options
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
