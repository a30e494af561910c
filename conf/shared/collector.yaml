# @package collector
# The keys of every collector option; see docs/collectors.md.
total_frames: null  # null is 10,000, or no limit where total_episodes is set
total_episodes: null
frames_per_batch: 1000
init_random_frames: 0
max_frames_per_traj: null
reset_at_each_iter: false
exploration_type: random
exploration: null  # a _target_, rbtool.EpsilonGreedy or rbtool.GaussianNoise, and its arguments
info_keys: null  # keys of the environment's info to store: [cost], or with defaults {success:false}
postproc: null  # a _target_ to run on each batch
use_buffers: null  # false sends steps through pipes, and lets observations change shape
