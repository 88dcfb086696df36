# Not shown to learn: ten steps leave its held-out success where it was.
# Granite 4.0 350M makes several calls in one reply, in its own tool format.
# It needs --tasks.path: a BFCL file, such as BFCL_v4_parallel.json.
model:
  name: ibm-granite/granite-4.0-350m
  frozen_layers: 20
env:
  name: function_calls
  options:
    max_turns: 1
agent:
  commands: free
  command_tokens: 256
rollout:
  groups: 8
  group_size: 4
  context: 1024
  contexts: 1
algo:
  name: grpo
  aggregation: token-mean
  keep: mixed
optim:
  learning_rate: 4e-6
train:
  steps: 10
  checkpoint_every: 5
  keep_checkpoints: 1
  episodes_every: 5
