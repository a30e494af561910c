_target_: rbtool.RayCollector
address: null  # a cluster's head, as host:port or auto; null starts a local instance
sync: false  # true waits for every worker's part of each batch
num_workers: 2
remote_configs:  # what each worker reserves; a list gives each its own
  num_cpus: 1
  num_gpus: null  # null reserves none, or a share of one GPU if the policy runs on CUDA
  memory: null  # bytes
  resources: null  # the cluster's custom resources, such as {simulator:1}
max_restarts: null  # how many lost or failed workers to replace; null is num_workers
worker_timeout: 60.0  # seconds without a step after which a worker counts as hung
preemptive_threshold: null  # with sync: once this share of the workers has filled its part, the rest stop early
