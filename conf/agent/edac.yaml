# Ensemble-diversified actor-critic; see docs/agents.md.
_target_: rbtool.EDAC
hidden_sizes: [128, 128]
history: null  # how many of the latest observations and actions the policy remembers
encoder: null  # a torch module of your own, before the hidden layers; see docs/new-methods.md
average_steps: 1000  # the most updates that the policy's weights are averaged over; 1 is off
gamma: 0.99
actor_lr: 2e-3
critic_lr: 5e-3
alpha_lr: 3e-3  # learning rate of the entropy weight
polyak_rate: 0.05
critics: 5  # how many there are; the lowest one's value counts
diversity_weight: 1.0  # the paper's eta, on the critics' slopes pointing alike; 0 is SAC-N
reach: 0.5  # how far the actor may go among the data's actions; 1 leaves it to the critics
reward_scale: auto  # auto measures the rewards; with a number, training sees reward * reward_scale
reward_shift: 0.0  # is added to each reward
