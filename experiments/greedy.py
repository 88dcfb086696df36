"""Greedy replies from transformers, to compare ours with. It needs PyTorch."""

from collections.abc import Sequence
from typing import Any

import transformers


class Greedy:
  """A hub model or an exported one, in float32 and in its own chat template."""

  def __init__(self, name: str, most_tokens: int, at_once: int):
    auto: Any = transformers.AutoModelForCausalLM
    self._model = auto.from_pretrained(name, dtype="float32")
    self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    self._most_tokens, self._at_once = most_tokens, at_once

  def prompt(self, chat: list[dict[str, str]], tools: Any = None) -> str:
    """The text that asks for a chat's next message."""
    return self._tokenizer.apply_chat_template(
      chat, tools=tools, add_generation_prompt=True, tokenize=False
    )

  def replies(self, prompts: Sequence[str]) -> list[str]:
    """A reply to each prompt. Prompts of like length share a batch."""
    tokenizer, order, replies = self._tokenizer, sorted(prompts, key=len), {}
    for start in range(0, len(order), self._at_once):
      some = order[start : start + self._at_once]
      inputs = tokenizer(some, padding=True, padding_side="left", return_tensors="pt")
      ids = self._model.generate(
        **inputs, max_new_tokens=self._most_tokens, do_sample=False
      )
      for prompt, row in zip(some, ids[:, inputs.input_ids.shape[1] :], strict=True):
        replies[prompt] = tokenizer.decode(row).partition(tokenizer.eos_token)[0]
    return [replies[x] for x in prompts]
