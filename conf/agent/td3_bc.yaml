# TD3+BC; see docs/agents.md.
_target_: rbtool.TD3BC
hidden_sizes: [256, 256]
gamma: 0.99
actor_lr: 3e-4
critic_lr: 3e-4
polyak_rate: 0.005
q_weight: 2.5  # of Q against cloning, in the actor's loss
target_noise: 0.2  # on the next action, as a share of half its range
noise_clip: 0.5
actor_every: 2  # critic updates to each of the actor
reward_scale: auto  # auto measures the rewards; with a number, training sees reward * reward_scale
reward_shift: 0.0  # is added to each reward
