# Rejection sampling: fine-tuning on the model's own successful episodes.
model:
  # A run of smollm2_warmup. From the untrained model, the entropy collapses first.
  name: runs/stages/warmup
  frozen_layers: 20
env:
  name: arl_jax.envs.last_word:LastWord
agent:
  system: Answer briefly.
rollout:
  groups: 16
  group_size: 8
algo:
  name: rft
optim:
  learning_rate: 5e-5
  b1: 0.8
  b2: 0.95
train:
  steps: 12
  keep_checkpoints: 1
