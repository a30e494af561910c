# ReBRAC; see docs/agents.md.
_target_: rbtool.ReBRAC
hidden_sizes: [256, 256]
gamma: 0.99
actor_lr: 1e-3
critic_lr: 1e-3
polyak_rate: 0.005
actor_penalty: 0.05  # on the squared distance from the stored action
critic_penalty: 0.01  # on that from the stored next action, in the TD target
layer_norm: true  # in the critics
target_noise: 0.2  # on the next action, as a share of half its range
noise_clip: 0.5
actor_every: 2  # critic updates to each of the actor
reward_scale: auto  # auto measures the rewards; with a number, training sees reward * reward_scale
reward_shift: 0.0  # is added to each reward
