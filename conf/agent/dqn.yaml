# Double DQN; see docs/agents.md.
_target_: rbtool.DQN
hidden_sizes: [128, 128]
history: null  # how many of the latest observations and actions the policy remembers
encoder: null  # a torch module of your own, before the hidden layers; see docs/new-methods.md
gamma: 0.99
critic_lr: 1e-3
polyak_rate: 0.005
huber_delta: 100.0  # the TD error beyond which its loss grows only in a line
reward_scale: auto  # auto measures the rewards; with a number, training sees reward * reward_scale
reward_shift: 0.0  # is added to each reward
