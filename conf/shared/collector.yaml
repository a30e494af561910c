# @package collector
# The keys of every collector option; see docs/collectors.md.
total_frames: null  # steps to collect; null is 10,000, or no limit where total_episodes is set
total_episodes: null  # stop once this many episodes have finished
frames_per_batch: 1000
init_random_frames: 0  # steps of random actions before the policy acts
max_frames_per_traj: null  # truncate an episode after this many steps
reset_at_each_iter: false  # true starts new episodes for each batch
exploration_type: random  # random samples from a stochastic policy, and deterministic does not
exploration: null  # noise on actions: _target_ rbtool.EpsilonGreedy or rbtool.GaussianNoise, and its arguments
info_keys: null  # keys of the environment's info to store: [cost], or with defaults {success:false}
postproc: null  # the _target_ of a function to run on each batch
use_buffers: null  # false sends steps through pipes, and lets observations change shape
