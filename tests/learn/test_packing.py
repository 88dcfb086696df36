"""Packing, on seeded random batches."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from arl_jax.learn.microbatches import MicrobatchPlan
from arl_jax.learn.packing import Packing
from arl_jax.sampling.decoding import blank_tokens
from arl_jax.trajectory import Prefixes, Source


@pytest.mark.parametrize("size", [7, 14, 16, 35])
def test_every_live_token_is_packed_once_with_its_row_and_its_kind(size):
  packing, rng = Packing(size), np.random.default_rng(size)
  offsets = np.tile(np.arange(7), (12, 1))
  plan_of, slots_of, unpack = map(
    jax.jit, (packing.plan, packing.slots, packing.unpack)
  )
  for _ in range(30):
    lengths, kinds = (
      rng.integers(0, 8, 12) * (rng.random(12) < 0.8),
      rng.integers(0, 3, 12),
    )
    plan, seen, order = plan_of(lengths, kinds), [], []
    for index in range(packing.count(plan)):
      row, offset, live = slots = jax.device_get(slots_of(plan, index))
      seen += zip(row[live], offset[live], strict=True)
      (kind,) = {*kinds[row[live]]}
      order.append(kind)
      for r in set(row[live]):
        (places,) = np.nonzero(live & (row == r))
        assert places.tolist() == [*range(places[0], places[0] + lengths[r])]
        assert (slots.first[places] == places[0]).all()
      values, here = jax.device_get(unpack(plan, index, 100 * row + offset, offsets))
      assert here.sum() == live.sum()
      assert (values == np.add.outer(100 * np.arange(12), np.arange(7)))[here].all()
    assert sorted(seen) == [(r, i) for r in range(12) for i in range(lengths[r])]
    assert order == sorted(order)


def test_short_rows_need_fewer_micro_batches_and_fill_the_gaps():
  packing, count = Packing(40), lambda x: int(packing.count(packing.plan(jnp.array(x))))
  assert [count([n] * 16) for n in (10, 5, 2, 0)] == [4, 2, 1, 0]
  assert count([15, 15, 15, 25, 25, 25]) == 3  # In their own order they would take 4.


def test_a_pair_is_never_parted():
  packing = Packing.fit(30, rows=12, longest=7, together=2)
  rng, plan_of = np.random.default_rng(0), jax.jit(packing.plan)
  for _ in range(100):
    start, end, _ = jax.device_get(plan_of(rng.integers(1, 8, 12)))
    assert (start[::2] // packing.size == (end[1::2] - 1) // packing.size).all()
    assert (np.sort(start)[1:] >= np.sort(end)[:-1]).all()


def plan(prefix_lengths, row_lengths):
  """Micro-batches of 40 slots, for prefixes and rows of up to 20."""
  sampled = (np.arange(21) == np.array(row_lengths)[:, None]) & (np.arange(21) > 0)
  tokens = blank_tokens(sampled.shape, 1)
  tokens = dataclasses.replace(tokens, source=sampled * Source.SAMPLED.value)
  prefixes = Prefixes(np.ones((len(prefix_lengths), 20), int), np.array(prefix_lengths))
  shard = jax.tree.map(lambda x: jnp.asarray(x)[None], (prefixes, tokens))
  return MicrobatchPlan(*shard, budget=40, together=1)


def work(*lengths):
  """How many passes and micro-batches there are."""
  schedule = plan(*lengths)
  passes = int(schedule.passes)
  return passes, sum(int(schedule.microbatches(i)[1][0]) for i in range(passes))


def test_padding_and_groups_that_are_left_out_cost_no_pass():
  assert work([20] * 8, [20] * 16) == (4, 8)
  assert work([5] * 8, [20] * 16) == (1, 8)
  assert work([5] * 8, [2] * 16) == (1, 1)
  assert work([20] * 8, [0] * 12 + [20] * 4) == (1, 2)
  assert work([20] * 8, [0] * 16) == (0, 0)


def test_utilization_counts_a_shared_prefix_once():
  assert plan([20, 10], [20, 15, 5, 0]).usage.tolist() == [30 + 40, 40 + 40]


def test_groups_of_one_are_packed_end_to_end():
  assert work([20] * 8, [20] * 8) == (1, 8)
  assert work([7] * 8, [3] * 8) == (1, 2)
