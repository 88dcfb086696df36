# A tiny model learns on `tally` when a thought is worth its tokens.
model:
  name: tiny
  dtype: float32
  width: 64
  layers: 2
  heads: 4
  kv_heads: 4
env:
  name: tally
demos:
  steps: 600
  episodes: 20000
  batch: 64
  optimizer: muon
  learning_rate: 0.006
data:
  thinking_share: 0.5
agent:
  thought_tokens: 7
  thought_end: "\n"
reward:
  token_cost: 0.02
rollout:
  groups: 16
  group_size: 8
algo:
  name: dr_grpo
optim:
  name: muon
  learning_rate: 0.0005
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
