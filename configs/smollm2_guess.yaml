# SmolLM2-135M-Instruct learns `guess` in 1,920 episodes.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  # Training the top ten of its 30 layers is enough, and tolerates a higher learning rate.
  frozen_layers: 20
env:
  name: guess
agent:
  # With free commands the untrained model almost never wins, so there is no signal.
  commands: constrained
rollout:
  groups: 8
  group_size: 4
algo:
  name: grpo
  # A mean within each episode would count a lucky first guess four times as much as
  # a guess of a long episode.
  aggregation: token-mean
  entropy_coef: 0.04
optim:
  learning_rate: 1e-4
  b1: 0.8
  b2: 0.95
  schedule: linear
  decay_steps: 60
  final_fraction: 0.1
train:
  steps: 60
  checkpoint_every: 20
  keep_checkpoints: 1
  episodes_every: 20
