"""Muon for the projections, beside Adam for the other weights."""

import math
from typing import Any

import jax
import optax

from arl_jax.models.interface import Params


def beside(adam: Any, momentum: float) -> optax.GradientTransformation:
  """`adam`, but with Muon in its place for the layers' matrices."""
  return optax.partition({"muon": _muon(momentum), "adam": adam}, _labels)


def _labels(params: Params) -> Any:
  def label(path: tuple[Any, ...], x: jax.Array) -> str:
    stacked = path[-1] == jax.tree_util.DictKey("kernel") and x.ndim > 2
    return "muon" if stacked else "adam"

  return jax.tree.map_with_path(label, params)


def _muon(momentum: float) -> optax.GradientTransformation:
  """Orthogonalised momentum, scaled to take Adam's rates (arXiv:2502.16982)."""

  def sides(x: jax.Array) -> optax.contrib.MuonDimensionNumbers:
    # After the axis of layers comes the model's width, first or last, and the rest.
    width = 1 if x.shape[1] > x.shape[-1] else x.ndim - 1
    rest = tuple(axis for axis in range(1, x.ndim) if axis != width)
    return optax.contrib.MuonDimensionNumbers(rest, width)

  def scaled(x: jax.Array) -> jax.Array:
    width = max(x.shape[1], x.shape[-1])
    return x * 0.2 * math.sqrt(max(width, x[0].size / width))

  return optax.chain(
    optax.contrib.scale_by_muon(
      beta=momentum, weight_dimension_numbers=lambda tree: jax.tree.map(sides, tree)
    ),
    optax.stateless(lambda updates, _: jax.tree.map(scaled, updates)),
  )
