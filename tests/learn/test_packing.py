"""Packing, on seeded random batches."""

import dataclasses

import jax
import numpy as np
import pytest

from arl_jax.learn.microbatches import MicrobatchPlan
from arl_jax.learn.packing import Packing
from arl_jax.sampling.decoding import blank_tokens
from arl_jax.trajectory import Prefixes, Source


@pytest.mark.parametrize(("lanes", "width"), [(1, 7), (2, 7), (5, 7), (3, 3), (8, 2)])
def test_every_live_token_is_packed_once_and_can_see_its_row(lanes, width):
  packing, rng = Packing(lanes, width, longest=7), np.random.default_rng(lanes)
  align, offsets = np.tile([width, 1, 1, 1], 3), np.tile(np.arange(7), (12, 1))
  plan_of, slots_of, unpack = map(
    jax.jit, (packing.plan, packing.slots, packing.unpack)
  )
  for _ in range(30):
    lengths = rng.integers(0, 8, 12) * (rng.random(12) < 0.8)
    plan, seen = plan_of(lengths, align), []
    for index in range(packing.count(plan)):
      row, offset, live = jax.device_get(slots_of(plan, index))
      seen += zip(row[live], offset[live], strict=True)
      assert (row // 4 == row[:, :1] // 4)[live].all()
      for r in set(row[live]):
        lane, _ = np.nonzero(live & (row == r))
        assert len(lane) == lengths[r]
        assert np.ptp(lane) <= packing.reach
      packed = (100 * row + offset).ravel()
      values, here = jax.device_get(unpack(plan, index, packed, offsets))
      assert here.sum() == live.sum()
      assert (values == np.add.outer(100 * np.arange(12), np.arange(7)))[here].all()
    assert seen == [(r, i) for r in range(12) for i in range(lengths[r])]


def test_short_rows_need_fewer_micro_batches():
  packing = Packing(lanes=4, width=10, longest=10)
  counts = [int(packing.count(packing.plan(np.full(16, n)))) for n in (10, 5, 2, 0)]
  assert counts == [4, 2, 1, 0]


def test_a_pair_is_never_parted():
  packing = Packing.fit(30, rows=12, longest=7, together=2)
  rng, plan_of = np.random.default_rng(0), jax.jit(packing.plan)
  for _ in range(100):
    start, end = jax.device_get(plan_of(rng.integers(1, 8, 12)))
    assert (start[::2] // packing.size == (end[1::2] - 1) // packing.size).all()
    assert (start[1:] >= end[:-1]).all()


def work(prefix_lengths, row_lengths):
  """The passes and micro-batches, of 40 slots, for prefixes and rows of up to 20."""
  sampled = (np.arange(21) == np.array(row_lengths)[:, None]) & (np.arange(21) > 0)
  tokens = blank_tokens(sampled.shape, 1)
  tokens = dataclasses.replace(tokens, source=sampled * Source.SAMPLED.value)
  prefixes = Prefixes(np.ones((len(prefix_lengths), 20), int), np.array(prefix_lengths))
  shard = jax.tree.map(lambda x: jax.numpy.asarray(x)[None], (prefixes, tokens))
  schedule = MicrobatchPlan(*shard, budget=40, together=1)
  passes = int(schedule.passes)
  return passes, sum(int(schedule.microbatches(i)[1][0]) for i in range(passes))


def test_padding_and_groups_that_are_left_out_cost_no_pass():
  assert work([20] * 8, [20] * 16) == (4, 8)
  assert work([5] * 8, [20] * 16) == (1, 8)
  assert work([5] * 8, [2] * 16) == (1, 1)
  assert work([20] * 8, [0] * 12 + [20] * 4) == (1, 2)
  assert work([20] * 8, [0] * 16) == (0, 0)


def test_groups_of_one_are_packed_end_to_end():
  assert work([20] * 8, [20] * 8) == (1, 8)
  assert work([7] * 8, [3] * 8) == (1, 2)
