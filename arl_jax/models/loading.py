"""Reads safetensors checkpoints straight into sharded arrays."""

import functools
import os
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
import safetensors
from etils import epath

from arl_jax.errors import UsageError
from arl_jax.models import hub, layout

_DTYPES = ("F32", "F16", "BF16")
_COMPARED_ROWS = 4096


def read(
  source: str, wanted: Mapping[layout.Path, jax.ShapeDtypeStruct], frozen_layers: int
) -> dict[layout.Path, jax.Array]:
  """Loads weights as float32, each process reading only the parts that it holds.

  Args:
    source: A hub name or a folder.
    wanted: The shape and sharding of each weight, without adapters.
    frozen_layers: How many of the checkpoint's layers go to the frozen stack.

  Raises:
    UsageError: The files are missing or damaged, or do not hold exactly these weights.
  """
  names = layout.stored_names(wanted, frozen_layers)
  shapes = {
    name: layout.stored_shape(path, wanted[path].shape)
    for path in wanted
    for name in names[path]
  }
  files = _locate(source)
  _check(source, files, shapes, embedding=names["embedding",][0])
  return {
    path: _assemble(path, x, [(files[name], name) for name in names[path]])
    for path, x in wanted.items()
  }


def _open(file: str) -> Any:
  try:
    return safetensors.safe_open(file, framework="numpy")
  except safetensors.SafetensorError as error:
    raise hub.damaged(file, error) from None
  except OSError as error:
    raise UsageError(
      f"Could not open {file} ({error}). Weights must be readable on a local disk."
    ) from None


def _locate(source: str) -> dict[str, str]:
  """The file that holds each tensor of a checkpoint."""
  if single := hub.find(source, hub.WEIGHTS):
    paths = [single]
  elif (index := hub.read_json(source, hub.WEIGHTS_INDEX)) is not None:
    if not isinstance(index.get("weight_map"), dict):
      raise hub.damaged(f"{source}/{hub.WEIGHTS_INDEX}", "no weight_map")
    paths = []
    for shard in sorted(set(map(str, index["weight_map"].values()))):
      if not (path := hub.find(source, shard)):
        raise hub.missing(source, shard)
      paths.append(path)
  elif hub.is_folder(source) and any(epath.Path(source).glob("pytorch_model*.bin")):
    raise UsageError(
      f"{source} has only pytorch_model .bin weights, and safetensors are needed. "
      "Convert them: load the model with transformers, and call save_pretrained."
    )
  else:
    raise hub.missing(source, f"{hub.WEIGHTS} (.bin weights are not read)")
  files = {}
  for file in map(os.fspath, paths):
    with _open(file) as tensors:
      files.update(dict.fromkeys(tensors.keys(), file))
  return files


def _some(names: Collection[str]) -> str:
  return min(names) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def _check(
  source: str,
  files: Mapping[str, str],
  shapes: Mapping[str, tuple[int, ...]],
  embedding: str,
) -> None:
  """Compares the checkpoint's headers with the config, before anything is loaded."""
  fix = f"Check that the weights and {hub.CONFIG} come from the same model."
  spare_head = layout.HEAD in files and layout.HEAD not in shapes
  if spare_head:
    shapes = {**shapes, layout.HEAD: shapes[embedding]}
  if absent := shapes.keys() - files.keys():
    if absent == {layout.HEAD}:
      fix = f"If it shares the embedding, set tie_word_embeddings in {hub.CONFIG}."
    raise UsageError(f"{source} lacks the tensor {_some(absent)}. {fix}")
  # Older checkpoints store RoPE's frequencies, which follow from the config.
  extra = [n for n in files if n not in shapes and "rotary_emb.inv_freq" not in n]
  if extra:
    raise UsageError(f"{source} has an unexpected tensor, {_some(extra)}. {fix}")
  for name, shape in shapes.items():
    with _open(files[name]) as tensors:
      tensor = tensors.get_slice(name)
      found, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
    if dtype not in _DTYPES:
      raise UsageError(
        f"{name} in {source} is {dtype}. Use weights in {', '.join(_DTYPES)}."
      )
    if found != shape:
      raise UsageError(f"{name} in {source} has shape {found}, not {shape}. {fix}")
  if spare_head and not _head_equals(files, embedding, shapes[layout.HEAD][0]):
    raise UsageError(
      f"{source} has tied embeddings, but its {layout.HEAD} differs from its "
      f"{embedding}. Set tie_word_embeddings to false in {hub.CONFIG}."
    )


def _head_equals(files: Mapping[str, str], other: str, rows: int) -> bool:
  for start in range(0, rows, _COMPARED_ROWS):
    block = (slice(start, min(start + _COMPARED_ROWS, rows)),)
    head, embedding = (_block(files[x], x, block) for x in (layout.HEAD, other))
    if not np.array_equal(head, embedding):
      return False
  return True


def _block(file: str, name: str, index: tuple[slice, ...]) -> np.ndarray:
  # A file is mapped only while it is read, so its pages do not pile up in memory.
  with _open(file) as tensors:
    return tensors.get_slice(name)[index]


def _assemble(
  path: layout.Path, wanted: jax.ShapeDtypeStruct, tensors: list[tuple[str, str]]
) -> jax.Array:
  """One weight, from the (file, name) of each of its layers."""
  stacked, groups = layout.is_stacked(path), layout.stored_axes(path)
  shape = wanted.shape[1:] if stacked else wanted.shape

  def part(file: str, name: str, spans: tuple[range, ...]) -> np.ndarray:
    # Of axes that are stored merged, only the first can be cut while reading.
    index, sizes, rest = [], [], []
    for first, *others in groups:
      step = int(np.prod([shape[axis] for axis in others]))
      index.append(slice(spans[first].start * step, spans[first].stop * step))
      sizes += [len(spans[first]), *(shape[axis] for axis in others)]
      rest += [slice(None), *(slice(spans[i].start, spans[i].stop) for i in others)]
    return _block(file, name, tuple(index)).reshape(sizes)[tuple(rest)]

  @functools.cache  # Devices that hold copies of a shard share one read.
  def shard(spans: tuple[range, ...]) -> np.ndarray:
    if not stacked:
      return part(*tensors[0], spans).astype(np.float32, copy=False)
    layers = np.empty([len(span) for span in spans], np.float32)
    for row, layer in enumerate(spans[0]):
      layers[row] = part(*tensors[layer], spans[1:])
    return layers

  def callback(index: Any) -> np.ndarray:
    return shard(tuple(range(n)[i] for n, i in zip(wanted.shape, index, strict=True)))

  return jax.make_array_from_callback(wanted.shape, wanted.sharding, callback)
