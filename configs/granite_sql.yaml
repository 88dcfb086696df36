# Granite 4.0 350M writes a query, reads its result or error, and submits.
# It needs --tasks.path: Spider. experiments.granite trains it on queries with no join.
model:
  name: ibm-granite/granite-4.0-350m
  frozen_layers: 20
env:
  name: sql
  options:
    show_columns: true
    max_turns: 3
    max_rows: 3
agent:
  commands: free
  command_tokens: 80
  # Without an example the untrained model never submits, so there is no signal.
  examples:
    - user: "Tables: city(name, people)\nQuestion: Which city is the largest?"
      assistant: SELECT name FROM city ORDER BY people DESC LIMIT 1
    - user: "name\nOslo\n(1 row)"
      assistant: submit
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
  # A penalty for each failed query would pay the agent to run only SELECT *.
  invalid: 0
optim:
  # At 1e-5, four steps are enough to put stray special tokens into replies.
  learning_rate: 2e-6
train:
  steps: 12
  checkpoint_every: 4
  keep_checkpoints: 1
  episodes_every: 4
