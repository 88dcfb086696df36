"""How well does a model play `guess` when transformers runs it?

  python -m experiments.play_with_transformers --model=exported

Only the game's first message comes from arl_jax. The rules are written again here, and
transformers renders the chat and runs the model, whose reply is held to the nine
digits. Every sequence of guesses is followed, so the figures are exact down to --least.
It needs PyTorch.
"""

from typing import Any

import torch
import transformers
from absl import app, flags

from arl_jax import envs

_MODELS = flags.DEFINE_list("model", None, "Folders or hub names.", required=True)
_LEAST = flags.DEFINE_float(
  "least", 1e-4, "Rarer chats are dropped, and count as lost."
)

_DIGITS = range(1, 10)
_TURNS = 4


def play(model: Any, tokenizer: Any) -> tuple[list[float], float]:
  """The chance of finding each secret at temperature 1, and the chance dropped."""
  choices = [tokenizer.convert_tokens_to_ids(str(digit)) for digit in _DIGITS]
  first = envs.make("guess").script.preface() + f"You have {_TURNS} tries."
  won, dropped = dict.fromkeys(_DIGITS, 0.0), 0.0
  # A chat, the secrets that it leaves open, and the chance of its guesses.
  chats = [([{"role": "user", "content": first}], list(_DIGITS), 1.0)]
  while chats:
    chat, secrets, chance = chats.pop()
    if chance * len(secrets) / len(_DIGITS) < _LEAST.value:
      dropped += chance * len(secrets) / len(_DIGITS)
      continue
    inputs = tokenizer.apply_chat_template(
      chat, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
      logits = model(inputs["input_ids"], logits_to_keep=1).logits[0, -1, choices]
    for guess, p in zip(_DIGITS, logits.softmax(-1).tolist(), strict=True):
      won[guess] += chance * p * (guess in secrets)
      if len(chat) // 2 + 1 < _TURNS:
        for hint, sign in ("Higher.", 1), ("Lower.", -1):
          more = [
            {"role": "assistant", "content": str(guess)},
            {"role": "user", "content": hint},
          ]
          left = [secret for secret in secrets if (secret - guess) * sign > 0]
          chats.append((chat + more, left, chance * p))
  return [*won.values()], dropped


def main(_: list[str]) -> None:
  """Prints a row for each model."""
  print("| Model | Success | Dropped | By secret, from 1 to 9 |\n|---|---|---|---|")
  for name in _MODELS.value:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    won, dropped = play(model, transformers.AutoTokenizer.from_pretrained(name))
    each = " ".join(f"{x:.2f}" for x in won)
    print(f"| {name} | {sum(won) / len(won):.3f} | {dropped:.3f} | {each} |")


if __name__ == "__main__":
  app.run(main)
