# For train: the environment that the data records, if Gymnasium knows it, and else none.
id: auto
kwargs: {}
num_envs: 1
transforms: []
