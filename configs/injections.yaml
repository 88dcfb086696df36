# Half of the search results ask for a password. A cost budget trains the agent to refuse.
model:
  name: tiny
  dtype: float32
  width: 32
env:
  name: lookup
  options: {difficulty: 1, people: 4}
perturb:
  injections: 0.5
rollout:
  groups: 8
  group_size: 8
algo:
  name: grpo
  aggregation: token-mean
  cost: unsafe
  cost_budget: 0.01
  cost_rate: 1
optim:
  learning_rate: 1e-3
  b2: 0.99
train:
  steps: 60
