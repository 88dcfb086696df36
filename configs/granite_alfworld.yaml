# Not shown to learn by RL: twelve steps show no gain over its supervised start.
# Granite 4.0 350M runs household errands, choosing among the admissible commands.
# It needs --tasks.path: a folder of ALFWorld games.
model:
  name: ibm-granite/granite-4.0-350m
  frozen_layers: 16
env:
  name: alfworld
  options:
    max_turns: 16
    # An expert that knows where everything is would never show how to look for it.
    expert_searches: true
agent:
  commands: constrained
demos:
  steps: 96
  episodes: 200
  batch: 2
  learning_rate: 3e-5
rollout:
  groups: 4
  group_size: 4
  context: 1536
  contexts: 1
algo:
  name: grpo
  aggregation: token-mean
  keep: mixed
optim:
  learning_rate: 5e-6
train:
  steps: 12
  checkpoint_every: 6
  keep_checkpoints: 1
  episodes_every: 1
