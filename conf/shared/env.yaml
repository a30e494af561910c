# @package env
# The keys of every env option.
id: null  # a Gymnasium id, or module:Id to import the module that registers it
kwargs: {}  # arguments for gymnasium.make
wrappers: []  # Gymnasium wrappers, innermost first: each a _target_ and its arguments
transforms: []  # transforms to run at every reset and step of collecting
num_envs: 1  # copies of the environment in each worker
vector: null  # native, envpool or brax, to step all copies in one call
ref_min_score: null  # the returns that normalise to 0 and 100; null is D4RL's, where it has any
ref_max_score: null
