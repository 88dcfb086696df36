# Granite 4.0 350M behind an unchanged program in the openai client, which asks for a
# Python call. It needs --tasks.path: BFCL's simple cases with their ground_truth, as
# experiments.granite writes them. Run it in a clone, which has the program.
model:
  name: ibm-granite/granite-4.0-350m
  frozen_layers: 20
env:
  name: agent
  options:
    run: envs.agent_python_call:run
agent:
  commands: free
  command_tokens: 64
rollout:
  groups: 8
  group_size: 4
  context: 1024
  step_timeout: 120
algo:
  name: grpo
  aggregation: token-mean
  keep: mixed
optim:
  learning_rate: 4e-6
train:
  steps: 16
  checkpoint_every: 4
  keep_checkpoints: 1
  episodes_every: 4
