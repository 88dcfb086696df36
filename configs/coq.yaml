# SmolLM2-135M-Instruct learns to prove generated lemmas, checked by Coq.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  frozen_layers: 20
env:
  name: coq
  options:
    max_turns: 4
agent:
  system: Answer briefly.
demos:
  # The untrained model says `intro` until its turns are gone, and so never wins.
  steps: 6
  episodes: 48
  batch: 8
  learning_rate: 1e-4
rollout:
  groups: 8
  group_size: 4
  context: 256
  choices: 32
  observation_tokens: 64
  workers: 16
  # On a CPU, sampling and Coq need the same cores.
  cohorts: 1
algo:
  name: grpo
  aggregation: token-mean
  keep: mixed
  entropy_coef: 0.02
optim:
  learning_rate: 4e-5
  b1: 0.8
  b2: 0.95
  schedule: linear
  decay_steps: 20
  final_fraction: 0.2
train:
  steps: 20
  checkpoint_every: 20
  keep_checkpoints: 1
  episodes_every: 20
eval:
  episodes: 128
