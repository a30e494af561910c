# rbtool collect --config-dir THIS_FOLDER --config-name config out=NEW_FOLDER
seed: 0
out: data/cartpole
overwrite: false
append: false
commit_seconds: 5.0
buffer:
  write_transforms: []
  num_shards: null
  address: null
  remote_configs: null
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
  total_frames: 128
  total_episodes: null
  frames_per_batch: 1000
  init_random_frames: 0
  max_frames_per_traj: 500
  reset_at_each_iter: false
  exploration_type: random
  exploration: null
  info_keys: null
  postproc: null
  use_buffers: null
  _target_: rbtool.Collector
policy:
  _target_: rbtool.RandomPolicy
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
