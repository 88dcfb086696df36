"""95% confidence intervals."""

import math
import statistics

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

Interval = tuple[float, float]

_Z = statistics.NormalDist().inv_cdf(0.975)
_UNSEEN = 3  # What none of n evaluator showed may still have a rate of 3 / n.


def wilson(successes: float, evaluator: float) -> Interval:
  """Wilson's score interval for a rate, from independent evaluator.

  It has a width even when all evaluator, or none, succeed.

  >>> [round(x, 4) for x in wilson(10, 10)]
  [0.7225, 1.0]
  """
  centre = successes + _Z**2 / 2
  half = _Z * math.sqrt(successes * (evaluator - successes) / evaluator + _Z**2 / 4)
  rate, scale = successes / evaluator, evaluator + _Z**2
  # The bounds keep rounding from putting an end outside [0, 1] or past the rate.
  low, high = (centre - half) / scale, (centre + half) / scale
  return min(max(low, 0.0), rate), max(min(high, 1.0), rate)


def of_mean(values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
  """Student's interval for the mean along the last axis, of two or more values.

  >>> [round(float(x), 3) for x in of_mean([1, 2, 3])]
  [-0.484, 4.484]
  """
  values = np.asarray(values, float)
  count, mean = values.shape[-1], values.mean(-1)
  half = _student(count) * values.std(-1, ddof=1) / math.sqrt(count)
  return mean - half, mean + half


def of_success(won: np.ndarray) -> Interval:
  """For the mean of `[seeds, tasks, repeats]` bool, where tasks and seeds are drawn.

  Repeats of a task are alike, so Wilson's interval gets the number of independent
  evaluator that would vary as little as the tasks' rates do (Korn and Graubard, 1998).
  The spread between seeds widens it.
  """
  rates, rate = won.mean((0, 2)), float(won.mean())
  tasks, evaluator = len(rates), float(len(rates))
  if tasks > 1 and 0 < rate < 1:
    spread = max(rates.var(), rate * (1 - rate) * tasks / won.size)
    worth = tasks * rate * (1 - rate) / spread * (_Z / _student(tasks)) ** 2
    evaluator = max(tasks, worth)
  low, high = wilson(rate * evaluator, evaluator)
  seeds = _half(won.mean((1, 2)))
  return (
    max(rate - math.hypot(rate - low, seeds), 0.0),
    min(rate + math.hypot(high - rate, seeds), 1.0),
  )


def of_difference(values: np.ndarray, others: np.ndarray) -> Interval:
  """For the difference of two means of `[seeds, tasks, repeats]`, paired by task.

  Seeds are paired too, if both have as many. For bool values it has a width even when
  no task differs.
  """
  by_task = values.mean((0, 2)) - others.mean((0, 2))
  half = _half(by_task)
  if values.dtype == bool:
    half = max(half, min(_UNSEEN / len(by_task), 1.0))
  first, second = values.mean((1, 2)), others.mean((1, 2))
  seeds = [first - second] if len(first) == len(second) else [first, second]
  half = math.hypot(half, *map(_half, seeds))
  return float(by_task.mean() - half), float(by_task.mean() + half)


def _half(values: np.ndarray) -> float:
  """Half the width of `of_mean`; 0 for one value, which shows no spread."""
  return float(np.ptp(of_mean(values))) / 2 if len(values) > 1 else 0.0


def _student(count: int) -> float:
  return special.stdtrit(count - 1, 0.975)
