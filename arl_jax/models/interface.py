"""What the rollout and the learner need from a model."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax

from arl_jax.errors import UsageError

Params = Any
"""A tree of arrays, in nested dicts."""

Attend = Callable[..., tuple[jax.Array, Any]]
"""`attend(queries, keys, values, cache) -> (output, entry)`: one layer's attention.

Queries are `[B, T, heads, head_dim]`; keys and values `[B, T, kv_heads, head_dim]`;
the output has the queries' shape. Scores are divided by `sqrt(head_dim)`. `cache` and
`entry` are trees (perhaps `None`) that the model passes along without looking inside.
A fifth argument, perhaps traced, is a sliding window: the tokens that a query sees.
On a mesh, `attend.by_batch(x)` keeps a `[B, ...]` activation split along B.
"""

Embedded = tuple[jax.Array, jax.Array]
"""Vectors `[B, T, width]`, and a mask `[B, T]` of the tokens that they stand in for."""


class Cache(NamedTuple):
  """What the built-in decoder's layers take, and return for their own tokens.

  Attributes:
    attention: The `cache` of `Model.hidden`, or its entries.
    states: A tree for each recurrent layer of a block, with a leading axis of blocks.
    routes: `[B, T, layers, chosen]`, as in `Tokens`.
  """

  attention: Any = None
  states: Any = ()
  routes: Any = None


class Runs(NamedTuple):
  """The `count` sequences in a row. Each `each` of them go on from one state.

  The first three fields are as in `packing.Slots`, and broadcast to `[B, T]`.
  """

  row: Any
  offset: Any
  live: Any
  count: int = 1  # type: ignore[assignment]
  each: int = 1


class ImageShape(Protocol):
  """The shape of what a model's image encoder takes and gives."""

  @property
  def size(self) -> int:
    """The side of the square image, in pixels."""

  @property
  def tokens(self) -> int:
    """The positions that an image takes in a context."""


class Model(abc.ABC):
  """A causal transformer, as pure functions of its weights.

  The library owns attention, and so masks, the KV cache, shared prompts and packing.
  A model computes everything else, one position at a time.

  Attributes:
    max_positions: The maximum context length.
    stop_ids: Tokens that end a reply, beside those of the tokenizer and its template.
    reads_vectors: Whether `hidden` takes `embedded`. If not, it is never passed.
    vision: What `see` takes and gives; None for a model that reads only text.
  """

  max_positions: int
  stop_ids: tuple[int, ...] = ()
  reads_vectors: bool = False
  vision: ImageShape | None = None
  _casts: tuple[str, ...] = ()  # Keys of weights that `hidden` can cast by itself.
  # With either of these shapes, `hidden` takes and returns a `Cache`.
  _states: Any = ()  # Of one sequence.
  _routes: Any = None  # Of one token.

  @abc.abstractmethod
  def init(self, key: jax.Array) -> Params:
    """Random float32 weights."""

  @abc.abstractmethod
  def hidden(
    self,
    params: Params,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    cache: Any,
    embedded: Embedded | None = None,
  ) -> tuple[jax.Array, Any]:
    """Runs the layers.

    Args:
      params: The weights, already cast to the compute dtype.
      tokens: `[B, T]` int32.
      positions: `[B, T]` int32, the number of tokens before each in its context.
      attend: To be called once by each layer, with that layer's slice of `cache`.
      cache: A tree whose arrays have a leading axis of layers.
      embedded: Vectors that replace the tokens' embeddings where the mask is true.

    Returns:
      The final hidden states `[B, T, width]`, and the entries that `attend` returned,
      stacked on a leading axis of layers.
    """

  @abc.abstractmethod
  def output_matrix(self, params: Params) -> jax.Array:
    """`[vocabulary, width]`: logits are `hidden @ output_matrix.T`."""

  def see(self, params: Params, images: jax.Array) -> jax.Array:
    """Image embeddings, which `hidden` takes in place of token embeddings.

    Args:
      params: The weights, already cast to the compute dtype.
      images: `[B, H, W, 3]` uint8, resized to `vision.size` if they have another size.

    Returns:
      `[B, vision.tokens, width]`, in the dtype of `params`.
    """
    raise no_encoder()

  def image_frame(self, vocabulary: Any) -> tuple[list[int], int, list[int]]:
    """A `Vocabulary`'s ids before an image, at each of its positions, and after it."""
    raise no_encoder()

  def for_decoding(self, params: Params) -> Params:
    """The weights to give `hidden` in a rollout's many small decode steps."""
    return params

  def load(self, key: jax.Array, shardings: Any) -> Params:
    """The float32 weights that training starts from, laid out as `shardings` says."""
    return jax.jit(self.init, out_shardings=shardings)(key)

  def axes(self, params: Params) -> Any:
    """For each weight, a tuple that names its axes from `arl_jax.sharding.RULES`.

    By default the first axis of each matrix is split over `fsdp`.
    """
    return jax.tree.map(
      lambda x: ("embed", *[None] * (x.ndim - 1)) if x.ndim > 1 else (None,) * x.ndim,
      params,
    )

  def trainable(self, params: Params) -> Any:
    """For each weight, whether it is trained. By default all are."""
    return jax.tree.map(lambda _: True, params)


def no_encoder() -> UsageError:
  """An error for a model that is shown an image, and has no encoder."""
  return UsageError(
    "This model has no image encoder. Use one that has, such as "
    "HuggingFaceTB/SmolVLM-256M-Instruct, or give the tiny one --model.image_size."
  )
