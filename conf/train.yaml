defaults:
  - shared/env
  - shared/collector
  - _self_
  - agent: cql
  - mode: offline
  - env: auto
  - storage: tensor
  - writer: round_robin
  - sampler: random
  - collector: single
  - device: auto
  - logger: csv
  - preset: none
  - optional shared/recipes@_global_: ${preset}/${agent}

seed: 0
data: null  # a saved buffer, a dataset or a log, or a list of them
schema: null  # a file that says how to read the data
allow_pickle: false  # read data that is a pickle, which can run any code
init_from: null  # an earlier run, whose agent this one starts with
inherit: true  # with init_from, keys at their defaults take that run's values
out: null  # the run's folder; null is a new one under runs/
overwrite: false  # replace a run that is already in the out folder

train:
  steps: null  # updates to make; null is 10,000 offline (120 for model_based), or what total_frames allows
  budget: null  # the most wall time, as in 90s, 10min or 1h; null is no bound, or 10min for agent=auto
  batch_size: 256
  precision: auto  # the number format of hidden layers: auto, float32 or bfloat16
  log_every: 100  # updates between two rows of metrics.csv
  eval_every: null  # updates between evaluations; null is five times a run, and 0 is never
  eval_episodes: null  # episodes in each evaluation; null is 10
  checkpoint_every: null  # updates between checkpoints; null is once a minute, and 0 is only at the end
  holdout: null  # the share of the data to keep out of training; null is none, or 0.2 for agent=auto
  holdout_by: null  # episode or time; null holds out by time if a log is dated or has few episodes
  data_weights: null  # each dataset's share of a batch; null goes by their sizes
  updates_per_frame: null  # updates for each collected step; null is 1, or 0.25 for discrete actions
  push_every: null  # the collector gets new weights after at least this many updates; null is 1
  offline_ratio: null  # finetune: the share of a batch that comes from data; null is 0.5

collector:  # for mode=online and mode=finetune
  total_frames: null  # steps to collect; null is what train.steps needs, or else 50,000
  frames_per_batch: 100  # steps collected between two rounds of updates
  init_random_frames: null  # random steps before the first update; null is 1,000, or 0 with init_from

buffer:
  transforms: []  # transforms to run on each sampled batch
  prefetch: null  # batches to sample ahead, in a thread; null is 0, or 2 from a remote buffer
  n_step: null  # steps in each TD target; null is 1, or 3 online with discrete actions
  frame_stack: null  # how many of the latest observations the agent sees at once
  hindsight: false  # in a goal environment, give sampled steps goals that their episodes went on to achieve
  hindsight_share: null  # the share of the sampled steps that get one; null is 0.8
  num_shards: null  # Ray actors that hold the collected steps; null keeps them in this process
  address: null  # the shards' Ray cluster; null is collector.address, or else a local instance
  remote_configs: null  # Ray's actor options for all shards, or a list with those of each
