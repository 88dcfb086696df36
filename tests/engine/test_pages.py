"""The allocator and the scheduler, on the host alone."""

import numpy as np

from arl_jax.engine import pages
from arl_jax.engine.scheduler import Scheduler
from arl_jax.engine.sequence import Request, Sequence
from arl_jax.engine.sizes import Sizes


def test_a_name_covers_all_the_tokens_before_its_page():
  first, other = pages.names([1, 2, 3, 4, 5], 2), pages.names([9, 2, 3, 4], 2)
  assert first == pages.names([1, 2, 3, 4], 2)
  assert len({*first, *other}) == 4


def test_a_prompt_can_be_found_until_its_pages_are_needed():
  pool = pages.Pages(4)
  prompt = pool.take(2)
  for page, name in zip(prompt, [b"a", b"b"], strict=True):
    pool.name(page, name)
  pool.release(prompt)
  assert not {*pool.take(2)} & {*prompt}
  assert pool.find([b"a", b"b", b"c"]) == prompt
  pool.release(prompt)
  assert pool.take(1) == prompt[1:]
  assert (pool.find([b"a", b"b"]), pool.free) == (prompt[:1], 0)


def ask(scheduler, ids):
  sequence = Sequence(0, 99, ids=ids, names=pages.names(ids, 4))
  sequence.request = Request(ids, np.zeros(2))
  scheduler.sequences.append(sequence)
  return sequence


def tick(scheduler):
  """Reads what is planned, and gives each sequence that has caught up a token."""
  plan = scheduler.plan(scheduler.budget())
  for sequence, count in plan.items():
    sequence.read += count
    sequence.ids += [0] * (sequence.read == len(sequence.ids))
  return plan


def test_decoding_comes_first_and_a_long_observation_fills_the_rest():
  scheduler = Scheduler(Sizes(4, 100, 25, 100, rows=4, budgets=(2, 4, 16)))
  short = ask(scheduler, [1, 2, 3])
  assert tick(scheduler) == {short: 2}
  long = ask(scheduler, [*range(20)])
  assert [tick(scheduler) for _ in range(4)] == [
    {short: 1, long: x} for x in (15, 3, 1, 1)
  ]


def test_the_youngest_gives_up_its_pages_and_is_read_again():
  scheduler = Scheduler(Sizes(4, 3, 3, 12, rows=4, budgets=(16,)))
  old, middle, young = (ask(scheduler, [i] * n) for i, n in enumerate([4, 2, 2]))
  assert tick(scheduler) == {old: 4, middle: 2, young: 2}
  assert tick(scheduler) == {old: 1, middle: 1}
  assert (young.read, young.pages) == (0, [])
  scheduler.close(old)
  assert tick(scheduler) == {middle: 1, young: 3}
