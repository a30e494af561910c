# rbtool train --config-dir THIS_FOLDER --config-name config out=NEW_FOLDER
env:
  id: Pendulum-v1
  kwargs: {}
  wrappers: []
  transforms: []
  num_envs: 1
  vector: null
  ref_min_score: null
  ref_max_score: null
collector:
  total_frames: null
  total_episodes: null
  frames_per_batch: 100
  init_random_frames: null
  max_frames_per_traj: null
  reset_at_each_iter: false
  exploration_type: random
  exploration: null
  info_keys: null
  postproc: null
  use_buffers: null
  _target_: rbtool.Collector
seed: 0
data: data/pendulum
schema: null
allow_pickle: false
init_from: null
inherit: false
out: runs/cql
overwrite: false
train:
  steps: 4
  budget: null
  batch_size: 4
  precision: auto
  log_every: 100
  eval_every: null
  eval_episodes: 1
  checkpoint_every: null
  holdout: null
  holdout_by: null
  data_weights: null
  updates_per_frame: null
  push_every: null
  offline_ratio: null
buffer:
  transforms: []
  prefetch: null
  n_step: null
  frame_stack: null
  hindsight: false
  hindsight_share: null
  num_shards: null
  address: null
  remote_configs: null
agent:
  _target_: rbtool.CQL
  hidden_sizes:
  - 4
  history: null
  encoder: null
  average_steps: 1000
  gamma: 0.99
  critic_lr: 0.005
  polyak_rate: 0.05
  conservative_weight: 0.2
  reach: 0.5
  temperature: 1.0
  lagrange_threshold: 5.0
  reward_scale: auto
  reward_shift: 0.0
  huber_delta: null
  actor_lr: 0.002
  alpha_lr: 0.003
  action_samples: 2
  max_q_backup: false
  entropy_backup: false
  bc_warmup_steps: 0
  orthogonal_init: false
  penalty_gradient: sampled
mode: offline
storage:
  _target_: rbtool.LazyTensorStorage
  max_size: null
  store_once: null
writer:
  _target_: rbtool.RoundRobinWriter
sampler:
  _target_: rbtool.PrioritizedSampler
  alpha: 0.6
  beta: 0.4
  beta_end: null
  beta_steps: null
  eps: 1.0e-08
  reduction: max
device:
  policy: cpu
  env: cpu
  storage: cpu
logger:
  _target_: rbtool.CsvLogger
