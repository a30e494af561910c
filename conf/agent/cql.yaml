# Conservative Q-learning. null is the default for the kind of action space; see docs/cql.md.
_target_: rbtool.CQL
hidden_sizes: null  # widths of the hidden layers, as in [256,256]
history: null  # how many of the latest observations and actions the policy remembers
encoder: null  # a torch module of your own, before the hidden layers; see docs/new-methods.md
average_steps: null  # the most updates that the policy's weights are averaged over; 1 is off
gamma: 0.99  # discount
critic_lr: null  # also the Lagrange multiplier's learning rate
polyak_rate: null  # how far the target network moves towards the critic at each update
conservative_weight: null  # weight of the penalty; 0 turns it off
reach: null  # how far the policy may go from the data's behaviour; 1 leaves it to the penalty
temperature: 1.0  # of the penalty's logsumexp
lagrange_threshold: null  # learn a multiplier that holds the penalty here; null is off
reward_scale: auto  # auto measures the rewards; with a number, training sees reward * reward_scale
reward_shift: 0.0  # is added to each reward

# A single discrete choice only.
huber_delta: null  # the TD error beyond which its loss grows only in a line

# Continuous and mixed actions only.
actor_lr: null
alpha_lr: null  # learning rate of the entropy weight
action_samples: null  # actions from each of the penalty's three proposals
max_q_backup: null  # true backs up the best of action_samples next actions
entropy_backup: null  # true adds the entropy bonus to the TD target
bc_warmup_steps: null  # updates for which the actor clones the data
orthogonal_init: null  # true starts the critics with orthogonal weights
penalty_gradient: null  # sampled (fast, unbiased) or exact
