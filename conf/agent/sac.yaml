# Soft actor-critic; see docs/agents.md.
_target_: rbtool.SAC
hidden_sizes: [256, 256]
history: null  # how many of the latest observations and actions the policy remembers
encoder: null  # a torch module of your own, before the hidden layers; see docs/new-methods.md
gamma: 0.99
actor_lr: 3e-4
critic_lr: 1e-3
alpha_lr: 1e-3  # learning rate of the entropy weight
entropy_share: null  # discrete actions only: the entropy to aim for, as a share of the largest; null is 0.8
polyak_rate: 0.005
reward_scale: auto  # auto measures the rewards; with a number, training sees reward * reward_scale
reward_shift: 0.0  # is added to each reward
