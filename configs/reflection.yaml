# A tiny model gets two attempts at `guess`, and learns what to note for the second.
model:
  name: tiny
  dtype: float32
  width: 64
  layers: 2
  heads: 4
  kv_heads: 4
env:
  name: guess
  options:
    max_turns: 2
demos:
  steps: 60
  episodes: 1000
  batch: 32
  optimizer: muon
  learning_rate: 0.006
agent:
  thought_tokens: 3
  thought_end: "\n"
  thinks: asked
reflection:
  attempts: 2
rollout:
  groups: 16
  group_size: 8
algo:
  name: grpo
  aggregation: token-mean
  entropy_coef: 0.03
optim:
  name: muon
  learning_rate: 0.002
  b2: 0.99
  warmup_steps: 5
  schedule: linear
  decay_steps: 250
  final_fraction: 0.2
train:
  steps: 250
  checkpoint_every: 500
  keep_checkpoints: 1
  episodes_every: 500
  microbatch_tokens: 1024
eval:
  episodes: 1000
