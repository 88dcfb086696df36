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
rollout:
  groups: 4
  group_size: 32
algo:
  name: ppo
  normalize: false
  lam: 0.7
  entropy_coef: 0.2
  minibatches: 4
optim:
  name: muon
  learning_rate: 0.002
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
