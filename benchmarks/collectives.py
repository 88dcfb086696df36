"""Reads which collectives a compiled program has, and in which loops."""

import math
import re
from typing import Any, NamedTuple

import jax

from arl_jax import sharding
from arl_jax.engine.programs import Engine

_KINDS = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
_LINE = re.compile(rf" = (.*?) ({_KINDS})(-start)?\(.*")
_CALLS = re.compile(r"(body|condition|calls|to_apply|\w+_computations?)=(\{.*?\}|\S+)")


class Collective(NamedTuple):
  """One collective.

  Attributes:
    kind: Such as `all-gather`.
    shapes: Of its results, on one device.
    devices: How many take part together.
    loops: How many loops it lies in.
    source: The JAX operation that it comes from.
  """

  kind: str
  shapes: tuple[tuple[int, ...], ...]
  devices: int
  loops: int
  source: str

  @property
  def size(self) -> int:
    """The entries in its largest result."""
    return max(map(math.prod, self.shapes))

  def __str__(self) -> str:
    shapes = " ".join(sorted({str(list(x)) for x in self.shapes}))
    return f"depth {self.loops}: {self.kind} of {shapes} over {self.devices}"


def find(hlo: str) -> list[Collective]:
  """The collectives in the text of a compiled program."""
  found, depths = [], dict[str, int]()
  # A computation is printed before those that call it.
  for computation in reversed(re.findall(r"(?ms)^(?:ENTRY )?%.*?^}", hlo)):
    head, *lines = computation.removeprefix("ENTRY ").splitlines()
    depth = depths.get(head.split()[0], 0)
    for line in lines:
      for how, callees in _CALLS.findall(line):
        for name in re.findall(r"%[\w.-]+", callees):
          depths[name] = max(
            depths.get(name, 0), depth + (how in ("body", "condition"))
          )
      if match := _LINE.search(line):
        sizes = re.findall(r"\[([\d,]*)\]", match[1])
        shapes = tuple(tuple(map(int, re.findall(r"\d+", x))) for x in sizes)
        source = line.partition('op_name="')[2].partition('"')[0]
        found.append(Collective(match[2], shapes, _devices(line), depth, source))
  return found


def _devices(line: str) -> int:
  groups = line.partition("replica_groups=")[2]
  if match := re.match(r"\[\d+,(\d+)\]", groups):
    return int(match[1])
  if match := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):
    axes = re.findall(r"('\w+')=(\d+)", match[1])
    return math.prod(int(size) for name, size in axes if name in match[2])
  return groups.partition("}")[0].count(",") + 1 if groups else 2


def tick_inputs(engine: Engine, weights: Any, batch: Any) -> tuple[Any, ...]:
  """The shapes and shardings that an engine's tick is called with."""
  policy, placement = engine.policy, engine.placement
  weights = jax.eval_shape(policy.cast, weights)
  places = jax.tree.broadcast(placement.everywhere, weights)
  places["model"] = jax.tree.map(
    lambda x, axes: sharding.named(placement.mesh, x.shape, sharding.gathered(axes)),
    weights["model"],
    policy.model.axes(weights["model"]),
  )
  split = jax.tree.broadcast(placement.outputs(), batch)
  pool = engine.new_pool.eval_shape(engine.sizes.pages)
  return sharding.placed(weights, places), pool, sharding.placed(batch, split)
