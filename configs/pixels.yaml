# A tiny model learns `frozenlake` from scratch, and from images alone.
model:
  name: tiny
  dtype: float32
  width: 64
  layers: 2
  heads: 4
  kv_heads: 4
  image_size: 16
  patch_size: 4
  image_tokens: 1
  vision_layers: 0
env:
  name: frozenlake
  options:
    max_turns: 6
vision:
  size: 16
rollout:
  groups: 16
  group_size: 8
algo:
  name: gigpo
  aggregation: token-mean
  entropy_coef: 0.02
optim:
  name: muon
  learning_rate: 0.003
  b2: 0.99
  warmup_steps: 5
  schedule: linear
  decay_steps: 300
  final_fraction: 0.2
train:
  steps: 300
  checkpoint_every: 500
  keep_checkpoints: 1
  episodes_every: 500
  microbatch_tokens: 1024
eval:
  episodes: 1000
