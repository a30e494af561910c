_target_: rbtool.load_policy
path: ???  # a run's folder, or a policy file
noise: 0.0  # epsilon for discrete actions, and else sigma as a share of half their range
