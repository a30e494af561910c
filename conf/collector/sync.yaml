_target_: rbtool.MultiSyncCollector
num_workers: 2
max_restarts: 0  # how many failed workers to replace
worker_timeout: 60.0  # seconds without a step after which a worker counts as hung
preemptive_threshold: null  # once this share of the workers has filled its part of a batch, the rest stop early
