# For train: no environment, and so no evaluation.
id: null
kwargs: {}
num_envs: 1
transforms: []
