# A tiny model learns which facts of `recall` to keep, in a store with room for two.
model:
  name: tiny
  dtype: float32
  width: 64
  layers: 2
  heads: 4
  kv_heads: 4
env:
  name: recall
  options:
    askable: 2
    questions: 1
    difficulty: 4
demos:
  steps: 1400
  episodes: 8000
  batch: 64
  optimizer: muon
  learning_rate: 0.006
memory:
  forget_every: 1
  slots: 2
  keys:
  - Ann
  - Ben
  - Carl
  - Dan
rollout:
  groups: 16
  group_size: 8
algo:
  name: grpo
  aggregation: token-mean
  keep: mixed
optim:
  name: muon
  learning_rate: 0.002
  b2: 0.99
  warmup_steps: 5
  schedule: linear
  decay_steps: 50
  final_fraction: 0.2
train:
  steps: 50
  checkpoint_every: 500
  keep_checkpoints: 1
  episodes_every: 500
  microbatch_tokens: 1024
eval:
  episodes: 1000
