# A tiny model learns `sokoban` with a value head, and from what tree search finds.
model:
  name: tiny
  dtype: float32
  width: 64
  layers: 3
  heads: 4
  kv_heads: 4
env:
  name: sokoban
demos:
  steps: 500
  episodes: 16000
  batch: 32
  optimizer: muon
  learning_rate: 0.006
rollout:
  groups: 16
  group_size: 6
search:
  simulations: 16
  turns: 1
algo:
  name: grpo
  aggregation: token-mean
  critic: true
optim:
  name: muon
  learning_rate: 0.001
  b2: 0.99
  warmup_steps: 5
  schedule: linear
  decay_steps: 60
  final_fraction: 0.2
train:
  steps: 60
  checkpoint_every: 500
  keep_checkpoints: 1
  episodes_every: 500
  microbatch_tokens: 1024
eval:
  episodes: 1000
