# rbtool train --config-dir THIS_FOLDER --config-name config out=NEW_FOLDER
env:
  id: CartPole-v1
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
data: data/cartpole
schema: null
allow_pickle: false
init_from: null
inherit: false
out: runs/cql-discrete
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
  holdout: 0.3
  holdout_by: null
  data_weights: null
  updates_per_frame: null
  push_every: null
  offline_ratio: null
buffer:
  transforms: []
  prefetch: null
  n_step: null
  frame_stack: 2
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
  critic_lr: 0.001
  polyak_rate: 0.02
  conservative_weight: 1.0
  reach: 0.5
  temperature: 1.0
  lagrange_threshold: null
  reward_scale: auto
  reward_shift: 0.0
  huber_delta: 100.0
  actor_lr: null
  alpha_lr: null
  action_samples: null
  max_q_backup: null
  entropy_backup: null
  bc_warmup_steps: null
  orthogonal_init: null
  penalty_gradient: null
mode: offline
storage:
  _target_: rbtool.LazyTensorStorage
  max_size: null
  store_once: null
writer:
  _target_: rbtool.RoundRobinWriter
sampler:
  _target_: rbtool.RandomSampler
device:
  policy: cpu
  env: cpu
  storage: cpu
logger:
  _target_: rbtool.CsvLogger
