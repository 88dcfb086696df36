# Two seats of one tiny model settle on a code, to pass on what only one of them sees.
model:
  name: tiny
  dtype: float32
  width: 64
  layers: 2
  heads: 4
  kv_heads: 4
env:
  name: relay
demos:  # Too few to teach the code. With none, neither seat has a reason to start a code.
  steps: 60
  episodes: 1920
  batch: 32
  optimizer: muon
  learning_rate: 0.006
rollout:
  groups: 16
  group_size: 8
algo:
  name: grpo
  aggregation: token-mean
  entropy_coef: 0.04
optim:
  name: muon
  learning_rate: 0.002
  b2: 0.99
  warmup_steps: 5
  schedule: linear
  decay_steps: 200
  final_fraction: 0.2
train:
  steps: 200
  checkpoint_every: 500
  keep_checkpoints: 1
  episodes_every: 500
  microbatch_tokens: 1024
eval:
  episodes: 1000
