# Not shown to learn: it has run for only a few steps.
# Granite 4.0 350M runs household errands, choosing among the admissible commands.
# It needs --tasks.path: a folder of ALFWorld games.
model:
  name: ibm-granite/granite-4.0-350m
  frozen_layers: 20
env:
  name: alfworld
  options:
    max_turns: 16
agent:
  commands: constrained
demos:
  steps: 16
  episodes: 96
  batch: 6
  learning_rate: 3e-5
rollout:
  groups: 6
  group_size: 4
  context: 1536
  contexts: 1
algo:
  name: grpo
  aggregation: token-mean
  keep: mixed
optim:
  learning_rate: 4e-6
train:
  steps: 5
  checkpoint_every: 16
  keep_checkpoints: 1
  episodes_every: 1
