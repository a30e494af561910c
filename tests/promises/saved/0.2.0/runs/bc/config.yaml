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
data:
- data/pendulum
- data/converted
schema: null
allow_pickle: false
init_from: null
inherit: false
out: runs/bc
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
  _target_: rbtool.BC
  hidden_sizes:
  - 4
  history: null
  encoder: null
  average_steps: 1000
  actor_lr: 0.002
  loss: absolute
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
