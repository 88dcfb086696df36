"""The shapes of a decoder's optional parts."""

import dataclasses

from arl_jax.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Experts:
  """A mixture of experts, in place of every layer's MLP.

  Attributes:
    count: The experts in a layer.
    chosen: How many of them each token goes through.
    width: The size of an expert's hidden layer.
    normalized: Whether the weights of a token's chosen experts are scaled to sum to 1.
    shared: Whether all tokens also go through the dense MLP, behind a sigmoid gate.
  """

  count: int
  chosen: int
  width: int
  normalized: bool = True
  shared: bool = False

  def __post_init__(self) -> None:
    if self.chosen > self.count:
      raise UsageError(
        f"num_experts_per_tok ({self.chosen}) is more than num_experts ({self.count})."
      )


@dataclasses.dataclass(frozen=True)
class DeltaNet:
  """Gated delta nets (arXiv:2412.06464), in place of attention in most layers.

  Attributes:
    key_heads: The heads of the queries and keys, which divide `value_heads`.
    taps: The length of the causal convolution before the recurrence.
  """

  key_heads: int
  value_heads: int
  key_dim: int
  value_dim: int
  taps: int

  def __post_init__(self) -> None:
    if self.value_heads % self.key_heads:
      raise UsageError(
        f"linear_num_value_heads ({self.value_heads}) must be a multiple of "
        f"linear_num_key_heads ({self.key_heads})."
      )

  @property
  def channels(self) -> int:
    """The size of a token's queries, keys and values together."""
    return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
