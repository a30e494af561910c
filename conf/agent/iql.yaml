# Implicit Q-learning; see docs/agents.md.
_target_: rbtool.IQL
hidden_sizes: [256, 256]
gamma: 0.99
actor_lr: 3e-4
critic_lr: 3e-4  # of Q and V
polyak_rate: 0.005
expectile: 0.7  # of Q that V learns
advantage_weight: 3.0  # the actor weighs a step by exp(advantage_weight * advantage)
max_weight: 100.0
actor_decay_steps: null  # updates over which actor_lr falls to 0 along a cosine; null is never
reward_scale: auto  # auto measures the rewards; with a number, training sees reward * reward_scale
reward_shift: 0.0  # is added to each reward
