# A tiny model learns `recall` from nothing but its last note and the newest message.
model:
  name: tiny
  dtype: float32
  width: 64
  layers: 2
  heads: 4
  kv_heads: 4
env:
  name: recall
demos:
  steps: 320
  episodes: 4000
  batch: 64
  optimizer: muon
  learning_rate: 0.006
agent:
  thought_tokens: 4
  thought_end: "\n"
memory:
  forget_every: 1
rollout:
  groups: 16
  group_size: 8
algo:
  name: grpo
  aggregation: token-mean
  keep: mixed
optim:
  name: muon
  learning_rate: 0.001
  b2: 0.99
  warmup_steps: 5
  schedule: linear
  decay_steps: 80
  final_fraction: 0.2
train:
  steps: 80
  checkpoint_every: 500
  keep_checkpoints: 1
  episodes_every: 500
  microbatch_tokens: 1024
eval:
  episodes: 1000
