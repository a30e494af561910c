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
