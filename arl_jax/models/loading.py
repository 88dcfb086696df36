"""Reads safetensors checkpoints straight into sharded arrays."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from arl_jax.errors import UsageError
from arl_jax.models import hub, layout
from arl_jax.models.architecture import Architecture
from arl_jax.models.checkpoint import Checkpoint
from arl_jax.models.families import FAMILIES
from arl_jax.models.naming import Naming

_COMPARED_ROWS = 4096


def load(decoder: Any, key: jax.Array, shardings: Any) -> Any:
  """A `Decoder`'s weights from its source, with any adapters drawn from `key`."""
  shapes = jax.eval_shape(decoder.init, key)
  places = traverse_util.flatten_dict(jax.tree.broadcast(shardings, shapes))
  wanted = {
    path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=places[path])
    for path, x in traverse_util.flatten_dict(shapes).items()
    if not layout.is_adapter(path)
  }
  weights = _read(
    decoder.source, decoder.architecture, wanted, decoder.options.frozen_layers
  )
  if adapters := {path: places[path] for path in places if path not in wanted}:

    def draw(key: jax.Array) -> dict[layout.Path, jax.Array]:
      drawn = traverse_util.flatten_dict(decoder.init(key))
      return {path: drawn[path] for path in adapters}

    weights |= jax.jit(draw, out_shardings=adapters)(key)
  return traverse_util.unflatten_dict(weights)


def _read(
  source: str,
  architecture: Architecture,
  wanted: Mapping[layout.Path, jax.ShapeDtypeStruct],
  frozen_layers: int,
) -> dict[layout.Path, jax.Array]:
  """Loads weights as float32, each process reading only the parts that it holds.

  Args:
    source: A hub name or a folder.
    architecture: What its config describes.
    wanted: The shape and sharding of each weight, without adapters.
    frozen_layers: How many of the checkpoint's layers go to the frozen stack.

  Raises:
    UsageError: The files are missing or damaged, or do not hold exactly these weights.
  """
  stored = Checkpoint(source)
  naming = Naming.of(architecture, stored.shapes)
  names = naming.tensors(wanted, frozen_layers)
  shapes = {
    name: layout.stored_shape(path, wanted[path].shape)
    for path in wanted
    for name in names[path]
  }
  for name in shapes.keys() - stored.shapes.keys():
    stored.join_experts(name, shapes[name][0])
  _check(source, stored, shapes, naming)
  return {path: _assemble(stored, path, x, names[path]) for path, x in wanted.items()}


def _some(names: Collection[str]) -> str:
  return min(names) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def _check(
  source: str, stored: Checkpoint, shapes: Mapping[str, tuple[int, ...]], naming: Naming
) -> None:
  """Compares the checkpoint's headers with the config, before anything is loaded."""
  fix = f"Check that the weights and {hub.CONFIG} come from the same model."
  head, embedding = naming.head, naming.embedding
  if spare_head := head in stored.shapes and head not in shapes:
    shapes = {**shapes, head: shapes[embedding]}
  if absent := shapes.keys() - stored.shapes.keys():
    if absent == {head}:
      fix = f"If it shares the embedding, set tie_word_embeddings in {hub.CONFIG}."
    raise UsageError(f"{source} lacks the tensor {_some(absent)}. {fix}")
  # Older checkpoints store RoPE's frequencies, which follow from the config.
  unread = r"rotary_emb\.inv_freq|" + FAMILIES[naming.architecture.family].unread
  if extra := [x for x in stored.shapes.keys() - shapes if not re.search(unread, x)]:
    raise UsageError(f"{source} has an unexpected tensor, {_some(extra)}. {fix}")
  for name, shape in shapes.items():
    stored.check_dtype(name)
    if (found := stored.shapes[name]) != shape:
      raise UsageError(f"{name} in {source} has shape {found}, not {shape}. {fix}")
  rows = shapes[embedding][0] * spare_head
  for start in range(0, rows, _COMPARED_ROWS):
    block = (slice(start, min(start + _COMPARED_ROWS, rows)),)
    if not np.array_equal(stored.read(head, block), stored.read(embedding, block)):
      raise UsageError(
        f"{source} has tied embeddings, but its {head} differs from its {embedding}. "
        f"Set tie_word_embeddings to false in {hub.CONFIG}."
      )


def _assemble(
  stored: Checkpoint, path: layout.Path, wanted: jax.ShapeDtypeStruct, names: list[str]
) -> jax.Array:
  """One weight, from the tensor of each of its layers."""
  stacked, groups = layout.is_stacked(path), layout.stored_axes(path)
  shape = wanted.shape[1:] if stacked else wanted.shape

  def part(name: str, spans: tuple[range, ...]) -> np.ndarray:
    # Of axes that are stored merged, only the first can be cut while reading.
    index, sizes, rest = [], [], []
    for first, *others in groups:
      step = int(np.prod([shape[axis] for axis in others]))
      index.append(slice(spans[first].start * step, spans[first].stop * step))
      sizes += [len(spans[first]), *(shape[axis] for axis in others)]
      rest += [slice(None), *(slice(spans[i].start, spans[i].stop) for i in others)]
    return stored.read(name, tuple(index)).reshape(sizes)[tuple(rest)]

  @functools.cache  # Devices that hold copies of a shard share one read.
  def shard(spans: tuple[range, ...]) -> np.ndarray:
    if not stacked:
      return part(names[0], spans).astype(np.float32, copy=False)
    layers = np.empty([len(span) for span in spans], np.float32)
    for row, layer in enumerate(spans[0]):
      layers[row] = part(names[layer], spans[1:])
    return layers

  def callback(index: Any) -> np.ndarray:
    return shard(tuple(range(n)[i] for n, i in zip(wanted.shape, index, strict=True)))

  return jax.make_array_from_callback(wanted.shape, wanted.sharding, callback)
