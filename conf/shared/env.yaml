# @package env
# The keys of every env option.
id: null
kwargs: {}
wrappers: []  # Gymnasium wrappers, innermost first: each a _target_ and its arguments
transforms: []  # run at every reset and step of collecting
num_envs: 1  # in each worker
vector: null  # native, envpool or brax steps all num_envs at once
ref_min_score: null  # the returns that normalise to 0 and 100; null is D4RL's, where it has any
ref_max_score: null
