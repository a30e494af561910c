id: Pendulum-v1
kwargs: {}
num_envs: 1
transforms: []
