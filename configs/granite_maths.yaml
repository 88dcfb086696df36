# Granite 4.0 350M runs Python in the sandbox, reads what it prints, and answers.
# It needs --tasks.path: GSM8K. experiments.granite trains it on two-step problems.
model:
  name: ibm-granite/granite-4.0-350m
  frozen_layers: 20
env:
  name: maths
  options:
    python: true
    max_turns: 2
    instructions: >-
      Use the python tool to run a program that ends with print(answer). Then give the
      final answer in \boxed{}.
agent:
  commands: free
  command_tokens: 128
  temperature: 0.7
rollout:
  groups: 8
  group_size: 6
  context: 1024
  contexts: 1
algo:
  name: grpo
  aggregation: token-mean
  keep: mixed
reward:
  invalid: 0
optim:
  learning_rate: 5e-6
train:
  steps: 10
  checkpoint_every: 5
  keep_checkpoints: 1
  episodes_every: 1
