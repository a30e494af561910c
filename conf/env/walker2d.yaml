id: Walker2d-v5
kwargs: {}
num_envs: 1
transforms: []
