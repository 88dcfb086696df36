# SmolLM2-135M-Instruct learns to click on four MiniWoB++ pages, in real Chromium.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  frozen_layers: 20
env:
  name: miniwob
  options:
    pages: [click-button, click-link, click-option, click-tab]
    max_turns: 2
agent:
  system: Answer briefly.
rollout:
  groups: 8
  group_size: 4
  context: 256
  choices: 32
  workers: 16
  # On a CPU, sampling and the browsers need the same cores.
  cohorts: 1
algo:
  name: grpo
  aggregation: token-mean
  keep: mixed
optim:
  learning_rate: 6e-5
  b1: 0.8
  b2: 0.95
  schedule: linear
  decay_steps: 40
  final_fraction: 0.2
train:
  steps: 40
  checkpoint_every: 20
  keep_checkpoints: 1
  episodes_every: 20
eval:
  episodes: 256
