# Advantage-weighted actor-critic; see docs/agents.md.
_target_: rbtool.AWAC
hidden_sizes: [128, 128]
history: null  # how many of the latest observations and actions the policy remembers
encoder: null  # a torch module of your own, before the hidden layers; see docs/new-methods.md
average_steps: 1000  # the most updates that the policy's weights are averaged over; 1 is off
gamma: 0.99
actor_lr: 2e-3
critic_lr: 5e-3
polyak_rate: 0.05
advantage_weight: null  # the paper's 1 / lambda: a step weighs exp(this * advantage); null measures the advantages
max_weight: 100.0  # a cap on that weight; with measured advantages, none exceeds 2.72
reward_scale: auto  # auto measures the rewards; with a number, training sees reward * reward_scale
reward_shift: 0.0  # is added to each reward
