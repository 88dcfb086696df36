"""A decoder's shape, and the parts that it is made of."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from arl_jax.errors import UsageError
from arl_jax.models import configs
from arl_jax.models.parts import DeltaNet, Experts
from arl_jax.models.rope import Rope
from arl_jax.models.vision import Vision


@dataclasses.dataclass(frozen=True)
class Architecture:
  """Everything but the weights that decides what a decoder computes.

  Attributes:
    family: The `model_type` of the text model's config.
    vocab_size: Rows of the embedding; may be more than the tokenizer has tokens.
    width: The hidden size.
    mlp_width: The size of the gated MLP's hidden layer.
    kv_heads: Key and value heads, each shared by `heads / kv_heads` query heads.
    max_positions: The longest context.
    norm_epsilon: Added to the mean square in each RMS norm.
    tied: Whether the embedding is also the output matrix.
    qkv_bias: Whether the query, key and value projections have biases.
    output_bias: Whether attention's output projection has a bias.
    mlp_bias: Whether the MLP's projections have biases.
    qk_norm: Whether each query and key head is normalised before it is rotated.
    vision: The image encoder, if there is one.
    windows: For each layer, the tokens that a query sees, itself included; 0 for all.
    window_rope: The RoPE of the layers that have a window, if it differs.
    attention_scale: Multiplies the scores, in place of `head_dim ** -0.5`.
    gated_attention: Whether each query comes with a sigmoid gate for its output.
    activation: The MLP's: "silu", or "gelu" in its tanh form.
    fused_mlp: Whether one projection gives the MLP's gate and its other input.
    norm_offset: Added to the weight of each norm.
    post_norms: Whether the outputs of attention and of the MLP are normalised too.
    residual_multiplier: Multiplies those outputs.
    period: The layers in a block. The last has attention, and the others `delta`.
    config: The JSON that this was read from.
  """

  family: str
  vocab_size: int
  width: int
  mlp_width: int
  layers: int
  heads: int
  kv_heads: int
  head_dim: int
  max_positions: int
  norm_epsilon: float = 1e-6
  tied: bool = False
  qkv_bias: bool = False
  output_bias: bool = False
  mlp_bias: bool = False
  qk_norm: bool = False
  rope: Rope = dataclasses.field(default_factory=Rope)
  vision: Vision | None = None
  windows: tuple[int, ...] = ()
  window_rope: Rope | None = None
  attention_scale: float | None = None
  gated_attention: bool = False
  activation: str = "silu"
  fused_mlp: bool = False
  norm_offset: float = 0.0
  post_norms: bool = False
  embedding_multiplier: float = 1.0
  residual_multiplier: float = 1.0
  logits_divisor: float = 1.0
  period: int = 1
  delta: DeltaNet | None = None
  experts: Experts | None = None
  config: str = dataclasses.field(default="", compare=False, repr=False)

  def __post_init__(self) -> None:
    if self.heads % self.kv_heads:
      raise UsageError(
        f"The number of heads ({self.heads}) must be a multiple of the number of "
        f"key-value heads ({self.kv_heads})."
      )
    if self.head_dim % 2:
      raise UsageError(
        f"RoPE turns pairs, so a head's size must be even; got {self.head_dim} "
        f"(width {self.width}, {self.heads} heads)."
      )

  @classmethod
  def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
    """Reads the contents of a `config.json`.

    Raises:
      UsageError: The config is malformed, or asks for something that the decoder would
        not compute exactly as transformers does.
    """
    return cls(**configs.read(config))

  def to_config(self) -> dict[str, Any]:
    """A config from which transformers and `from_config` build this architecture."""
    return configs.write(self)
