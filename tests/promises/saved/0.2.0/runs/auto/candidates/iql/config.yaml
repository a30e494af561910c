# rbtool train --config-dir THIS_FOLDER --config-name config out=NEW_FOLDER
env:
  id: null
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
data: data/plant.csv
schema:
  observation:
  - temp
  - mode
  action:
    pump:
      labels:
      - idle
      - run
    heat:
      low: '0'
      high: '9'
      max_change: '5'
  reward: -abs(next.temp - 20)
  limits:
  - temp <= 23
  clock: hour
allow_pickle: false
init_from: null
inherit: false
out: runs/auto/candidates/iql
overwrite: false
train:
  steps: 30
  budget: null
  batch_size: 256
  precision: auto
  log_every: 100
  eval_every: 0
  eval_episodes: null
  checkpoint_every: null
  holdout: 0.2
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
  _target_: rbtool.IQL
  hidden_sizes:
  - 4
  history: null
  encoder: null
  average_steps: 1000
  gamma: 0.99
  actor_lr: 0.002
  critic_lr: 0.005
  polyak_rate: 0.05
  expectile: 0.7
  advantage_weight: null
  max_weight: 100.0
  actor_decay_steps: null
  reward_scale: auto
  reward_shift: 0.0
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
  policy: auto
  env: cpu
  storage: cpu
logger:
  _target_: rbtool.CsvLogger
