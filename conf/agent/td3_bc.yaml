# TD3+BC; see docs/agents.md.
_target_: rbtool.TD3BC
hidden_sizes: [128, 128]
history: null  # how many of the latest observations and actions the policy remembers
encoder: null  # a torch module of your own, before the hidden layers; see docs/new-methods.md
average_steps: 1000  # the most updates that the policy's weights are averaged over; 1 is off
gamma: 0.99
actor_lr: 2e-3
critic_lr: 5e-3
polyak_rate: 0.1
reach: 0.4  # how far the actor may go among the data's actions; 1 lets go of them
q_weight: null  # in place of reach, the paper's fixed weight of Q against cloning, such as 2.5
target_noise: 0.2  # on the next action, as a share of half its range
noise_clip: 0.5
actor_every: 2  # critic updates to each of the actor
reward_scale: auto  # auto measures the rewards; with a number, training sees reward * reward_scale
reward_shift: 0.0  # is added to each reward
