"""The recipe `granite_agent` in TRL's `GRPOTrainer`.

TRL is given the program's prompt and rewards, and generates the replies itself. It
needs the packages in benchmarks/requirements.txt.
"""

import json
import pathlib
import time
from typing import Any

import datasets
import huggingface_hub
import torch
import transformers
import trl

import arl_jax
from arl_jax.data import load_tasks
from envs import agent_python_call

_MICRO_BATCH = 4


class _Clock(transformers.TrainerCallback):
  """Notes the seconds from its start to the end of each step."""

  def __init__(self) -> None:
    self.seconds: list[float] = []
    self._started = time.monotonic()

  def on_step_end(self, *unused_args: Any, **unused_kwargs: Any) -> None:
    self.seconds.append(time.monotonic() - self._started)


def _reward(completions: list[Any], task: list[str], **unused: Any) -> list[float]:
  each = (
    agent_python_call.rewards(json.loads(x), reply[0]["content"])
    for x, reply in zip(task, completions, strict=True)
  )
  return [x["format"] + x["right"] for x in each]


def _model(config: arl_jax.Config) -> torch.nn.Module:
  """The model, with the same weights frozen as `model.frozen_layers` freezes."""
  model: Any = transformers.AutoModelForCausalLM.from_pretrained(
    config.model.name, dtype=torch.float32, attn_implementation="sdpa"
  )
  model.requires_grad_(False)
  model.model.layers[config.model.frozen_layers :].requires_grad_(True)
  model.model.norm.requires_grad_(True)
  return model


def train(config: arl_jax.Config) -> list[float]:
  """Saves models in `checkpoint-STEP`, and returns the seconds to each step's end."""
  # TRL otherwise reports each trainer to the Hugging Face Hub.
  huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
  clock, batch, optim = _Clock(), config.rollout, config.optim
  rows = [
    {"prompt": agent_python_call.messages(dict(x)), "task": json.dumps(dict(x))}
    for x in load_tasks(pathlib.Path(config.tasks.path))
  ]
  settings = trl.GRPOConfig(
    output_dir=config.workdir,
    seed=config.seed,
    max_steps=config.train.steps,
    num_generations=batch.group_size,
    per_device_train_batch_size=_MICRO_BATCH,
    gradient_accumulation_steps=batch.groups * batch.group_size // _MICRO_BATCH,
    max_completion_length=config.agent.command_tokens,
    temperature=config.agent.temperature,
    loss_type="dapo",  # The mean over the batch's tokens.
    beta=config.algo.kl_coef,
    learning_rate=optim.learning_rate,
    lr_scheduler_type="constant",
    adam_beta1=optim.b1,
    adam_beta2=optim.b2,
    max_grad_norm=optim.clip_norm,
    optim="adamw_torch_fused",
    # The defaults of these three are slower on a CPU.
    pad_to_multiple_of=None,
    activation_checkpointing=False,
    bf16=False,
    use_cpu=not torch.cuda.is_available(),
    save_steps=config.train.checkpoint_every,
    save_only_model=True,
    logging_steps=1,
    report_to="none",
  )
  trl.GRPOTrainer(
    model=_model(config),
    args=settings,
    reward_funcs=_reward,
    train_dataset=datasets.Dataset.from_list(rows),
    callbacks=[clock],
  ).train()
  return clock.seconds
