format_version: 1
seed: 0
seeds: 1
model:
  name: tiny
  tokenizer: ''
  dtype: float32
  random_weights: false
  lora_rank: 0
  lora_alpha: 16.0
  frozen_layers: 0
  remat: false
  fused_attention: true
  width: 8
  layers: 1
  heads: 2
  kv_heads: 2
  max_positions: 4096
  image_size: 0
  patch_size: 4
  image_tokens: 1
  vision_layers: 1
env:
  name: guess-v0
  options: {}
tasks:
  path: ''
  test_path: ''
  test_share: 0.1
  columns: {}
reward:
  success: 1.0
  efficiency: 0.0
  valid_action: 0.0
  step_cost: 0.0
  token_cost: 0.0
  tool_cost: 0.0
  progress: 0.0
  progress_gamma: 1.0
perturb:
  tool_errors: 0.0
  noise: 0.0
  stale: 0.0
  injections: 0.0
curriculum:
  adaptive: false
  target: 0.5
  rate: 0.1
  pool: 0
  pool_share: 0.5
demos:
  steps: 0
  episodes: 1000
  batch: 32
  optimizer: adamw
  learning_rate: 0.0001
agent:
  system: ''
  examples: []
  commands: constrained
  temperature: 1.0
  thought_tokens: 0
  thinks: always
  thought_end: </think>
  command_tokens: 16
  min_command_tokens: 0
  command_end: ''
search:
  simulations: 0
  width: 8
  exploration: 1.0
  turns: 0
  episodes: 1
  imitation: 1.0
memory:
  forget_every: 2
  kept_turns: 1
  latents: 1
  slots: 1
  keys:
  - a
  - b
  actions: 2
  lasting: true
reflection:
  attempts: 1
  discount: 0.8
self_training:
  propose: false
  novelty: 1.0
  vote: false
opponent:
  name: self
  seat: 1
vision:
  size: 0
  look: false
  blank: false
rollout:
  groups: 2
  group_size: 4
  context: 0
  contexts: 8
  kept_turns: 4
  observation_tokens: 1024
  choices: 64
  workers: 0
  cohorts: 2
  ahead: 0
  step_timeout: 30.0
  reset_timeout: 300.0
data:
  path: ''
  test_path: ''
  test_share: 0.1
  thinking_share: 1.0
  expert_episodes: 0
  batch: 32
  max_tokens: 2048
  skip_long: false
algo:
  name: grpo
  estimator: grpo
  normalize: true
  gamma: 1.0
  lam: 0.95
  step_weight: 1.0
  forks: 0
  critic: false
  loss: ppo
  ratio: token
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 0.0
  tau_pos: 1.0
  tau_neg: 1.05
  aggregation: seq-mean-token-mean
  value_coef: 0.5
  value_clip: 0.0
  entropy_coef: 0.02
  epochs: 1
  minibatches: 1
  keep: all
  keep_share: 0.25
  rounds: 1
  overlong_penalty: 0.0
  overlong_share: 0.2
  kl_coef: 0.0
  kl_in: loss
  kl_estimator: k3
  kl_target: 0.0
  kl_rate: 0.1
  cost: ''
  cost_budget: 0.0
  cost_rate: 0.02
  replay_groups: 0
  replay_steps: 4
  correction: auto
  max_weight: 2.0
  teacher: ''
  reward_model: ''
  process_reward_model: ''
  env_coef: 1.0
  beta: 0.1
  margin: 0.0
  label_smoothing: 0.0
  desirable_weight: 1.0
  undesirable_weight: 1.0
optim:
  name: adamw
  learning_rate: 0.002
  schedule: linear
  warmup_steps: 0
  decay_steps: 800
  final_fraction: 0.25
  b1: 0.9
  b2: 0.99
  eps: 1.0e-08
  weight_decay: 0.0
  clip_norm: 1.0
mesh:
  data: 1
  fsdp: 1
  tensor: 1
train:
  steps: 3
  checkpoint_every: 2
  keep_checkpoints: 2
  episodes_every: 2
  microbatch_tokens: 1024
  compilation_cache: ~/.cache/arl_jax
  wandb_project: ''
eval:
  episodes: 16
  every: 0
  seed: 0
  samples: 1
  choose: all
  checkpoint: latest
  member: 0
  play: false
versions:
  arl_jax: 0.1.0
  jax: 0.10.2
  jaxlib: 0.10.2
  flax: 0.12.8
  optax: 0.2.9
  orbax-checkpoint: 0.12.13
  transformers: 5.27.1
