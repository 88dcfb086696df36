"""Times TRL's `GRPOTrainer` on `answers` or `agent`. It needs what `trl_baseline` does.

`answers` uses TRL's own generation. TRL has none for many turns of given lengths, so
`agent` uses a `rollout_func`, which leaves out the episodes that have ended.
"""

from typing import Any

import torch
import transformers
import trl
from absl import app, flags

from benchmarks import trainers, trl_baseline, workloads

_FRAMING = flags.DEFINE_integer("framing", 10, "Template tokens around an observation.")
_STOP = 2  # Any id will do for the token that ends a reply.


class _Timed(trl.GRPOTrainer):
  """Notes the time and the tokens of each rollout."""

  measured: dict[str, list[Any]]

  def _generate(self, prompts: list[Any]) -> Any:
    started = trl_baseline.now()
    prompt_ids, completion_ids, mask, *_ = result = super()._generate(prompts)
    each = {
      "rollout_seconds": trl_baseline.now() - started,
      "sampled_tokens": sum(map(sum, mask) if mask else map(len, completion_ids)),
      "context_tokens": sum(map(len, [*prompt_ids, *completion_ids])),
    }
    for name, value in each.items():
      self.measured.setdefault(name, []).append(value)
    return result


def _left_padded(rows: list[list[int]], device: Any) -> tuple[Any, Any]:
  size = max(map(len, rows))
  ids = torch.tensor([[-1] * (size - len(x)) + x for x in rows], device=device)
  return ids.clamp(min=0), (ids >= 0).long()


class _Generate:
  """Calls `model.generate` on the whole transcripts in each turn."""

  def __init__(self, model: Any, prompts: list[list[int]]):
    self._model = model

  def replies(self, contexts: dict[int, list[int]], lengths: list[int]) -> Any:
    """For each episode that goes on, at least so many sampled tokens."""
    ids, mask = _left_padded([*contexts.values()], self._model.device)
    options = trl_baseline.PLAIN_SAMPLING | {"max_new_tokens": max(lengths)}
    return self._model.generate(ids, attention_mask=mask, **options)[:, ids.shape[1] :]


class _Cached:
  """Computes each group's prompt once, and keeps the KV cache between turns."""

  def __init__(self, model: Any, prompts: list[list[int]]):
    ids, size = torch.tensor(prompts, device=model.device), workloads.GROUP_SIZE
    self._model, self._live = model, [*range(len(prompts))]
    self._cache = model.base_model(ids[::size, :-1], use_cache=True).cache
    self._cache.batch_repeat_interleave(size)
    self._mask = torch.ones_like(ids[:, :-1])

  def replies(self, contexts: dict[int, list[int]], lengths: list[int]) -> Any:
    kept = self._mask.new_tensor([self._live.index(x) for x in contexts])
    self._cache.batch_select_indices(kept)
    self._live, self._mask, sampled = [*contexts], self._mask[kept], []
    read = zip(contexts.values(), self._mask.sum(1).tolist(), strict=True)
    ids, mask = _left_padded([x[count:] for x, count in read], self._model.device)
    for i in range(max(lengths)):
      self._mask = torch.cat([self._mask, mask], 1)
      logits = self._model(
        ids,
        attention_mask=self._mask,
        position_ids=(self._mask.cumsum(1) - 1)[:, -ids.shape[1] :],
        cache=self._cache,
        use_cache=True,
        logits_to_keep=1,
      ).logits
      sampled.append(ids := trl_baseline.draw(logits[:, -1].float().softmax(-1)))
      mask = mask.new_tensor([[i + 1 < x] for x in lengths])
    return torch.cat(sampled, 1)


def _play(texts: list[str], trainer: Any) -> dict[str, Any]:
  """TRL's `rollout_func` for `agent`, with random prompts and observations."""
  model, size = trainer.model.eval(), workloads.GROUP_SIZE

  def random_ids(count: int) -> list[int]:
    return torch.randint(model.config.vocab_size, (count,)).tolist()

  system = random_ids(workloads.SYSTEM_TOKENS)
  tasks = [system + random_ids(workloads.TASK_TOKENS) for _ in texts[::size]]
  prompts = [tasks[i // size] for i in range(len(texts))]
  episodes = [*map(workloads.episode, range(len(texts)))]
  ids: list[list[int]] = [[] for _ in texts]
  masks: list[list[int]] = [[] for _ in texts]
  kind = _Cached if trl_baseline.ROLLOUT.value == "cached" else _Generate
  with torch.no_grad(), trainer.accelerator.autocast():
    sampler = kind(model, prompts)
    for turn in range(max(len(x.replies) for x in episodes)):
      live = {i: x.replies[turn] for i, x in enumerate(episodes) if x.replies[turn:]}
      replies = sampler.replies(
        {i: prompts[i] + ids[i] for i in live}, [*live.values()]
      )
      for (i, length), reply in zip(live.items(), replies.tolist(), strict=True):
        seen = sum(
          x + _FRAMING.value for x in episodes[i].observations[turn : turn + 1]
        )
        ids[i] += [*reply[:length], _STOP, *random_ids(seen)]
        masks[i] += [1] * length + [0] * (1 + seen)
  model.train()
  return {
    "prompt_ids": prompts,
    "completion_ids": ids,
    "logprobs": None,
    "env_mask": masks,
  }


def main(argv: list[str]) -> None:
  """Runs the workload that the flags name and writes the result."""
  name, groups = trainers.uneven_workload(argv)
  rollout, settings = trl_baseline.ROLLOUT.value, {"max_completion_length": 8192}
  if rollout == ("cached" if name == "answers" else "continuous"):
    raise app.UsageError(f"{name} has no --rollout={rollout}.")
  prompts: list[Any] = [""] * groups
  parts: dict[str, Any] = {"rollout_func": _play}
  if name == "answers":
    asked = workloads.questions(str(trainers.QUESTIONS.value), groups)
    prompts = [[{"role": "user", "content": x}] for x in asked]
    tokenizer = transformers.AutoTokenizer.from_pretrained(trainers.MODEL.value)
    parts = {"processing_class": tokenizer}
    settings = {"max_completion_length": workloads.ANSWER_TOKENS}
    settings["use_transformers_continuous_batching"] = rollout == "continuous"
  _Timed.measured = {}
  longest = 2 * workloads.ANSWER_TOKENS if name == "answers" else 2048
  result = trl_baseline.train(_Timed, prompts, longest, settings, **parts)
  trainers.write(result | _Timed.measured)


if __name__ == "__main__":
  app.run(main)
