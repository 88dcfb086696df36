"""Draws learning curves."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from arl_jax.run.evaluating import intervals
from arl_jax.run.storage.metrics import Line

_PANELS = {
  "success": "Success",
  "return": "Return",
  "loss": "Loss",
  "accuracy": "Accuracy",
  "margin": "Margin",
  "entropy": "Entropy (nats)",
}


def draw(lines: Sequence[Line], title: str) -> bytes:
  """A PNG of the main metrics and their running means, against episodes or examples."""
  unit = "episodes" if "episodes" in lines[0] else "examples"
  names = [x for x in _PANELS if x in lines[0] and (x, unit) != ("loss", "episodes")]
  figure = Figure(figsize=(10, 3.2), dpi=110, layout="constrained")
  figure.suptitle(title, parse_math=False)
  used = np.cumsum([line[unit] for line in lines])
  window = int(np.clip(len(lines) // 10, 1, 20))
  for i, name in enumerate(names, 1):
    axes = figure.add_subplot(1, len(names), i)
    values = np.array([line.get(name) for line in lines], float)
    axes.plot(used, values, ".", color="C0", alpha=0.3, ms=4, label="each step")
    label = f"mean of the last {window}"
    if "by_seed" in lines[0]:
      by_seed = [line["by_seed"][name] for line in lines]
      band(axes, used, by_seed, window, "C0", f"{label}, 95% interval over seeds")
    else:
      axes.plot(used, running_mean(values, window), color="C0", label=label)
    held_out = np.array([line.get(f"eval/{name}") for line in lines], float)
    if (known := ~np.isnan(held_out)).any():
      axes.plot(used[known], held_out[known], "o", color="C1", ms=4, label="evaluation")
    axes.set(xlabel=unit.capitalize(), title=_PANELS[name])
    if name in ("success", "accuracy"):
      axes.set_ylim(-0.02, 1.02)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(alpha=0.3)
  figure.axes[0].legend(loc="best", fontsize="small")
  png = io.BytesIO()
  figure.savefig(png, format="png")
  return png.getvalue()


def band(
  axes: Axes, x: ArrayLike, by_seed: ArrayLike, window: int, colour: str, label: str
) -> None:
  """Draws the mean of `[steps, seeds]` running means, with its 95% interval."""
  smooth = np.apply_along_axis(running_mean, 0, np.array(by_seed, float), window)
  axes.plot(x, smooth.mean(-1), color=colour, label=label)
  axes.fill_between(x, *intervals.of_mean(smooth), color=colour, alpha=0.2, lw=0)


def running_mean(x: np.ndarray, window: int) -> np.ndarray:
  """The mean over a trailing window."""
  sums = np.convolve(x, np.ones(window))[: len(x)]
  return sums / np.minimum(np.arange(len(x)) + 1, window)
