defaults:
  - _self_
  - shared/env
  - agent: cql
  - env: auto
  - storage: tensor
  - writer: round_robin
  - sampler: random
  - device: auto

seed: 0
data: null  # a saved buffer or a dataset file
out: null  # the run's folder; null is a new one under runs/
overwrite: false  # replace the run in out

train:
  steps: 10000
  batch_size: 256
  precision: auto  # of hidden layers: auto, float32 or bfloat16
  log_every: 100
  eval_every: null  # null is five times a run where there is an environment; 0 is never
  eval_episodes: 10

buffer:
  transforms: []  # run on each sample
  prefetch: 0  # samples to draw ahead, in a thread
  n_step: null  # steps in each TD target, discounted by agent.gamma
  frame_stack: null  # observations that the agent sees at once
