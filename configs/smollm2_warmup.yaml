# The first steps of smollm2_sft: a weak start for the stages that use rollouts.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  frozen_layers: 20
env:
  name: arl_jax.envs.last_word:LastWord
agent:
  system: Answer briefly.
data:
  path: runs/stages/data/chats.jsonl
  batch: 16
algo:
  name: sft
optim:
  learning_rate: 1e-4
  b1: 0.8
  b2: 0.95
train:
  steps: 8
  keep_checkpoints: 1
