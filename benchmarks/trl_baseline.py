"""Times TRL's `GRPOTrainer` on a benchmark workload, on CUDA if there is a device.

pip install -r benchmarks/requirements.txt
python -m benchmarks.trl_baseline --workload=speed_short --out=result.json
"""

import importlib.metadata
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import huggingface_hub
import tokenizers
import torch
import transformers
import trl
from absl import app, flags

from benchmarks import trainers, workloads

ROLLOUT = flags.DEFINE_enum(
  "rollout",
  "generate",
  ["generate", "cached", "continuous"],
  "generate: `model.generate` on the whole transcript each turn. cached: compute each "
  "group's prompt once and keep the cache across turns. continuous: transformers' "
  "continuous batching, for `answers`.",
)
_MICRO_BATCH = flags.DEFINE_integer(
  "micro_batch",
  None,
  "Episodes in each backward pass. By default, chosen for the device.",
  lower_bound=1,
)
_TRIM_HEAD = flags.DEFINE_bool(
  "trim_head",
  False,
  "Patch the update to compute logits for the sampled tokens only. Unmodified TRL "
  "computes them for observations too, and on a CPU for prompts.",
)

# The most tokens in a default micro-batch.
_CPU_MICRO_BATCH_TOKENS = 1024
_CUDA_MICRO_BATCH_TOKENS = 16384

PLAIN_SAMPLING = {
  "do_sample": True,
  "temperature": 1.0,
  "top_k": 0,
  "top_p": 1.0,
  "repetition_penalty": 1.0,
  "eos_token_id": None,
  "use_cache": True,
}

# Takes a model, `[groups, prompt_tokens]` prompts, `[turns, episodes,
# observation_tokens]` observations and the length of an action. Returns the actions
# and their log-probabilities, both `[turns, episodes, action_tokens]`.
Sampler = Callable[
  [torch.nn.Module, torch.Tensor, torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]
]


def now() -> float:
  """Returns the time once the device has finished its queued work."""
  if torch.cuda.is_available():
    torch.cuda.synchronize()
  return time.perf_counter()


def _log_probs(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
  """Returns the log-probabilities of `[...]` tokens under `[..., V]` logits."""
  return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def draw(probs: torch.Tensor) -> torch.Tensor:
  """`[rows, 1]` ids by one draw a row; `torch.multinomial` makes one for each entry."""
  cumulative = probs.cumsum(-1)
  total = cumulative[:, -1:]
  return torch.searchsorted(cumulative, total * (1 - torch.rand_like(total)))


def sample_with_generate(
  model: torch.nn.Module,
  prompts: torch.Tensor,
  observations: torch.Tensor,
  action_tokens: int,
) -> tuple[torch.Tensor, torch.Tensor]:
  """A `Sampler` that calls `model.generate` on the whole transcript each turn."""
  tokens = prompts.repeat_interleave(observations.shape[1] // len(prompts), dim=0)
  actions, log_probs = [], []
  for observation in observations:
    tokens = torch.cat([tokens, observation], dim=1)
    output = model.generate(
      tokens,
      attention_mask=torch.ones_like(tokens),
      max_new_tokens=action_tokens,
      **PLAIN_SAMPLING,
      output_logits=True,
      return_dict_in_generate=True,
    )
    action = output.sequences[:, tokens.shape[1] :]
    actions.append(action)
    log_probs.append(_log_probs(torch.stack(output.logits, dim=1), action))
    tokens = output.sequences
    del output  # Frees this turn's cache before the next one is built.
  return torch.stack(actions), torch.stack(log_probs)


def sample_with_cache(
  model: torch.nn.Module,
  prompts: torch.Tensor,
  observations: torch.Tensor,
  action_tokens: int,
) -> tuple[torch.Tensor, torch.Tensor]:
  """A `Sampler` that computes each prompt once and keeps the cache across turns."""
  turns, episodes, _ = observations.shape
  cache = model.base_model(prompts, use_cache=True).cache
  cache.batch_repeat_interleave(episodes // len(prompts))
  actions = prompts.new_empty(turns, episodes, action_tokens)
  log_probs = torch.empty_like(actions, dtype=torch.float32)
  unread = prompts.new_empty(episodes, 0)
  for turn, observation in enumerate(observations):
    unread = torch.cat([unread, observation], dim=1)
    for i in range(action_tokens):
      output = model(unread, cache=cache, use_cache=True, logits_to_keep=1)
      probs = output.logits[:, -1].float().softmax(-1)
      unread = draw(probs)
      actions[turn, :, i] = unread[:, 0]
      log_probs[turn, :, i] = probs.gather(-1, unread)[:, 0].log()
  return actions, log_probs


class Rollout:
  """TRL's `rollout_func`, with random prompts and observations.

  Attributes:
    seconds: The time each call took.
    sampled_tokens: Tokens sampled in the latest call.
    context_tokens: Tokens of every kind in the latest call's episodes.
  """

  def __init__(self, workload: workloads.Workload, sampler: Sampler) -> None:
    self._workload = workload
    self._sampler = sampler
    self.seconds: list[float] = []
    self.sampled_tokens = 0
    self.context_tokens = 0

  def __call__(self, prompts: list[str], trainer: trl.GRPOTrainer) -> dict[str, Any]:
    """Plays a step's episodes, and returns them a group after another."""
    work, model = self._workload, trainer.model
    if len(prompts) != work.episodes:
      raise ValueError(f"TRL asked for {len(prompts)} episodes, not {work.episodes}.")
    start = now()

    def random_tokens(*shape: int) -> torch.Tensor:
      return torch.randint(model.config.vocab_size, shape, device=model.device)

    def join(observed: torch.Tensor, sampled: torch.Tensor) -> torch.Tensor:
      return torch.cat([observed, sampled], dim=-1).transpose(0, 1).flatten(1)

    prompt_ids = random_tokens(work.groups, work.prompt_tokens)
    observations = random_tokens(work.turns, work.episodes, work.observation_tokens)
    model.eval()
    # One autocast around all the turns casts each weight once.
    with torch.no_grad(), trainer.accelerator.autocast():
      actions, log_probs = self._sampler(
        model, prompt_ids, observations, work.action_tokens
      )
    model.train()

    prompt_ids = prompt_ids.repeat_interleave(work.group_size, dim=0)
    completion_ids = join(observations, actions)
    zeros = torch.zeros_like(observations)
    result = {
      "prompt_ids": prompt_ids.tolist(),
      "completion_ids": completion_ids.tolist(),
      "logprobs": join(zeros.float(), log_probs).tolist(),
      "env_mask": join(zeros, torch.ones_like(actions)).tolist(),
    }
    self.sampled_tokens = actions.numel()
    self.context_tokens = prompt_ids.numel() + completion_ids.numel()
    self.seconds.append(now() - start)
    return result


class TrimmedHeadTrainer(trl.GRPOTrainer):
  """`GRPOTrainer` with logits only at the positions that its loss reads."""

  def _compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any]) -> Any:
    self._sampled_columns = inputs["tool_mask"].any(dim=0).nonzero()[:, 0]
    return super()._compute_loss(model, inputs)

  def _get_per_token_logps_and_entropies(
    self,
    model: torch.nn.Module,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    logits_to_keep: int,
    **unused_kwargs: Any,
  ) -> tuple[torch.Tensor, torch.Tensor, None]:
    columns = self._sampled_columns
    positions = columns + input_ids.shape[1] - logits_to_keep
    logits = model(
      input_ids, attention_mask, use_cache=False, logits_to_keep=positions - 1
    ).logits
    log_probs = logits.float().log_softmax(-1)
    chosen = log_probs.gather(-1, input_ids[:, positions, None])[..., 0]
    with torch.no_grad():
      entropy = -(log_probs.exp() * log_probs).sum(-1)
    zeros = chosen.new_zeros(len(input_ids), logits_to_keep)
    return (
      zeros.index_copy(1, columns, chosen),
      zeros.index_copy(1, columns, entropy),
      None,
    )


class StepTimer(transformers.TrainerCallback):
  """Times each step, from before its rollout to after its optimizer update."""

  def __init__(self) -> None:
    self.seconds: list[float] = []
    self._start = 0.0

  def on_step_begin(self, *unused_args: Any, **unused_kwargs: Any) -> None:
    self._start = now()

  def on_step_end(self, *unused_args: Any, **unused_kwargs: Any) -> None:
    self.seconds.append(now() - self._start)


def load_model(name: str, *, random_weights: bool) -> torch.nn.Module:
  """Returns a float32 causal language model, given its name or folder."""
  options = {"dtype": torch.float32, "attn_implementation": "sdpa"}
  if random_weights:
    config = transformers.AutoConfig.from_pretrained(name)
    return transformers.AutoModelForCausalLM.from_config(config, **options)
  return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def _placeholder_tokenizer() -> transformers.PreTrainedTokenizerBase:
  """Returns a one-word tokenizer: TRL requires one, but the work is all token ids."""
  words = tokenizers.models.WordLevel({"<pad>": 0}, unk_token="<pad>")
  return transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>", eos_token="<pad>"
  )


def _micro_batch(episodes: int, longest: int) -> int:
  """The flag, or the largest divisor of the batch within the device's token budget."""
  if _MICRO_BATCH.value and episodes % _MICRO_BATCH.value:
    raise app.UsageError(f"--micro_batch must divide {episodes} episodes.")
  cuda = torch.cuda.is_available()
  budget = _CUDA_MICRO_BATCH_TOKENS if cuda else _CPU_MICRO_BATCH_TOKENS
  rows = range(1, budget // longest + 1)
  return _MICRO_BATCH.value or max((n for n in rows if episodes % n == 0), default=1)


def _peak_memory_bytes() -> int:
  if torch.cuda.is_available():
    return torch.cuda.max_memory_allocated()
  return trainers.peak_resident_bytes()


def train(
  trainer_class: Any, prompts: list[Any], longest: int, settings: Any, **parts: Any
) -> dict[str, Any]:
  """Trains the model that the flags name, and returns the times and the memory.

  Args:
    trainer_class: `GRPOTrainer` or a subclass.
    prompts: One for each group, in every step.
    longest: About the most tokens in an episode.
    settings: More arguments for `GRPOConfig`.
    **parts: More arguments for the trainer.
  """
  if torch.cuda.device_count() > 1:
    raise app.UsageError("Choose one GPU with CUDA_VISIBLE_DEVICES.")
  # TRL otherwise reports each trainer to the Hugging Face Hub.
  huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
  size, steps, timer = workloads.GROUP_SIZE, trainers.STEPS.value, StepTimer()
  micro_batch = _micro_batch(size * len(prompts), longest)
  model = load_model(trainers.MODEL.value, random_weights=trainers.RANDOM_WEIGHTS.value)

  def reward(completions: list[str], **unused_kwargs: Any) -> list[float]:
    return [float(i % size) for i in range(len(completions))]

  with tempfile.TemporaryDirectory() as folder:
    config = trl.GRPOConfig(
      output_dir=folder,
      max_steps=steps,
      num_generations=size,
      per_device_train_batch_size=micro_batch,
      # With one rollout for each optimizer step, TRL computes no old log-probabilities.
      gradient_accumulation_steps=size * len(prompts) // micro_batch,
      num_iterations=1,
      beta=0.0,
      **settings,
      # The default pads prompts and completions each to a multiple of 128.
      pad_to_multiple_of=None,
      activation_checkpointing=False,
      optim="adamw_torch_fused",
      lr_scheduler_type="constant",
      bf16=trainers.DTYPE.value == "bfloat16",
      use_cpu=not torch.cuda.is_available(),
      save_strategy="no",
      logging_strategy="no",
      report_to="none",
      disable_tqdm=True,
    )
    trainer_class(
      model=model,
      args=config,
      reward_funcs=reward,
      train_dataset=datasets.Dataset.from_dict({"prompt": prompts * steps}),
      callbacks=[timer],
      **{"processing_class": _placeholder_tokenizer()} | parts,
    ).train()
  return {
    "step_seconds": timer.seconds,
    "peak_memory_bytes": _peak_memory_bytes(),
    "versions": {
      name: importlib.metadata.version(name)
      for name in ("trl", "transformers", "torch")
    },
  }


def main(argv: list[str]) -> None:
  """Runs the workload that the flags name and writes the result."""
  work = trainers.workload(argv)
  samplers = {"generate": sample_with_generate, "cached": sample_with_cache}
  if ROLLOUT.value not in samplers:
    raise app.UsageError(f"This workload has no --rollout={ROLLOUT.value}.")
  rollout = Rollout(work, samplers[ROLLOUT.value])
  result = train(
    TrimmedHeadTrainer if _TRIM_HEAD.value else trl.GRPOTrainer,
    [""] * work.groups,
    work.episode_tokens,
    {"max_completion_length": work.turns * work.turn_tokens},
    rollout_func=rollout,
  )
  counts = {x: getattr(rollout, x) for x in ("sampled_tokens", "context_tokens")}
  trainers.write(result | counts | {"rollout_seconds": rollout.seconds})


if __name__ == "__main__":
  app.run(main)
