"""Evaluation during training, as more metrics of a step."""

from arl_jax import sharding
from arl_jax.learn.descent import Descent
from arl_jax.learn.fitting import Fitter
from arl_jax.learn.state import State
from arl_jax.run.building import assembly
from arl_jax.run.configuration.config import Config
from arl_jax.run.evaluating import outcomes
from arl_jax.run.evaluating.held_out import HeldOut
from arl_jax.run.evaluating.trials import Contestant, Trials


class Scheduled:
  """What `eval` would find for the present state. It changes nothing in training."""

  def __init__(self, config: Config, parts: assembly.Parts, learner: Descent):
    self._seeds, self._like = config.seeds, learner.layout.abstract
    self._test = (
      HeldOut(learner) if isinstance(learner, Fitter) else Trials(config, parts, config)
    )

  def measure(self, state: State) -> dict[str, float]:
    """Metrics named `eval/...`. All processes must call this together."""
    states = [state]
    if self._seeds > 1:
      states = sharding.unstacked(state, self._like, self._seeds)
    if isinstance(self._test, HeldOut):
      found = self._test.figures(states)
    else:
      contestants = [Contestant(x.weights, x.aides, int(x.step)) for x in states]
      found = outcomes.figures(self._test.outcomes(contestants), self._test.members)
      found["success_low"], found["success_high"] = found["success_ci"]
    return {f"eval/{name}": x for name, x in found.items() if isinstance(x, float)}
