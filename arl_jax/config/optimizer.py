"""The `optim` flags."""

import dataclasses

from arl_jax.config.base import Settings, setting
from arl_jax.errors import UsageError

OPTIMIZERS = ("adamw", "muon", "sgd")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Settings):
  """How a gradient changes the weights.

  The schedule counts training steps and has a length of its own, so that extending a
  run does not change the rates that it has already used.
  """

  prefix = "optim."

  name: str = setting(
    "adamw",
    "The optimizer. Muon takes the layers' matrices, and leaves the rest to AdamW.",
    choices=OPTIMIZERS,
  )
  learning_rate: float = setting(1e-5, "The peak learning rate.", least=0)
  schedule: str = setting(
    "constant", "The decay after warm-up.", choices=("constant", "linear", "cosine")
  )
  warmup_steps: int = setting(0, "Steps in which the rate rises from 0.", least=0)
  decay_steps: int = setting(0, "Steps of decay after the warm-up.", least=0)
  final_fraction: float = setting(
    0.0, "The share of the peak rate that is left after the decay.", least=0, most=1
  )
  b1: float = setting(0.9, "Adam's decay of the mean.", least=0, most=0.999999)
  b2: float = setting(0.999, "Adam's decay of the square.", least=0, most=0.999999)
  eps: float = setting(1e-8, "Adam's epsilon.", above=0)
  weight_decay: float = setting(0.0, "Decoupled, on every trained weight.", least=0)
  clip_norm: float = setting(1.0, "The largest gradient norm; 0 for any.", least=0)

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.schedule != "constant" and not self.decay_steps:
      raise UsageError(
        f"A {self.schedule} schedule needs a length. Set --optim.decay_steps."
      )
