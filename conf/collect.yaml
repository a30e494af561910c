defaults:
  - _self_
  - shared/env
  - shared/collector
  - env: cartpole
  - policy: random
  - collector: single
  - storage: tensor
  - writer: round_robin
  - sampler: random
  - device: auto

seed: 0
out: null  # the buffer's folder; null is a new one under data/
overwrite: false  # replace a buffer that is already in the out folder
append: false  # add to a buffer that is already in the out folder
commit_seconds: 5.0  # seconds between saves, which is about the most that a crash loses

buffer:
  write_transforms: []  # transforms to run on rows as they are written
  num_shards: null  # Ray actors that hold the steps; null keeps them in this process
  address: null  # the shards' Ray cluster; null is collector.address, or else a local instance
  remote_configs: null  # Ray's actor options for all shards, or a list with those of each
