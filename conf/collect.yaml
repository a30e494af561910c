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
overwrite: false  # replace the buffer in out
append: false  # add to the buffer in out
commit_seconds: 5.0  # a crash loses at most about this much collecting

buffer:
  write_transforms: []  # run on the rows as they are written
  num_shards: null  # Ray actors that hold the steps; null keeps them in this process
  address: null  # the shards' Ray cluster; null is collector.address, or else a local instance
  remote_configs: null  # Ray's actor options for all shards, or a list with those of each
