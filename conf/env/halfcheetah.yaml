id: HalfCheetah-v5
kwargs: {}
num_envs: 1
transforms: []
