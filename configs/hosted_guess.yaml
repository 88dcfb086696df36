# The quick start at half its batch, with the game in plain Python in worker processes.
model:
  name: tiny
  dtype: float32
env:
  name: hosted_guess
rollout:
  groups: 8
  group_size: 8
algo:
  name: grpo
  entropy_coef: 0.02
optim:
  learning_rate: 2e-3
  b2: 0.99
  schedule: linear
  decay_steps: 800
  final_fraction: 0.25
train:
  steps: 600
  checkpoint_every: 100
  episodes_every: 200
  microbatch_tokens: 1024
