_target_: rbtool.load_policy
path: ???  # a run's folder, or a policy file
noise: 0.0  # the chance of a random discrete action, or Gaussian noise as a share of half the range
trust: false  # load a network that is a pickle, which runs code
