# A tiny model learns `countdown` from scratch, on tasks that it sets itself.
model:
  name: tiny
  dtype: float32
  width: 64
  layers: 2
  heads: 4
  kv_heads: 4
env:
  name: countdown
  options:
    attempts: 1
self_training:
  propose: true
rollout:
  groups: 16
  group_size: 8
algo:
  name: grpo
  aggregation: token-mean
  entropy_coef: 0.15
optim:
  name: muon
  learning_rate: 0.002
  b2: 0.99
  warmup_steps: 5
  schedule: linear
  decay_steps: 120
  final_fraction: 0.2
train:
  steps: 120
  checkpoint_every: 500
  keep_checkpoints: 1
  episodes_every: 500
  microbatch_tokens: 1024
eval:
  episodes: 1000
