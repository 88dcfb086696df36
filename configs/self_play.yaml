# A tiny model learns `tictactoe` from scratch, by playing both seats.
model:
  name: tiny
  dtype: float32
  width: 64
  layers: 2
  heads: 4
  kv_heads: 4
env:
  name: tictactoe
  options:
    random_moves: 4
memory:
  forget_every: 0
rollout:
  groups: 8
  group_size: 8
algo:
  name: gigpo
  aggregation: token-mean
  entropy_coef: 0.05
optim:
  name: muon
  learning_rate: 0.003
  b2: 0.99
  warmup_steps: 5
  schedule: linear
  decay_steps: 600
  final_fraction: 0.2
train:
  steps: 600
  checkpoint_every: 500
  keep_checkpoints: 1
  episodes_every: 500
  microbatch_tokens: 1024
eval:
  episodes: 1000
