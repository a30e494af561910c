agent:
  hidden_sizes: [256, 256, 256]
  average_steps: 1
  actor_lr: 3e-4
  critic_lr: 3e-4
  polyak_rate: 0.005
  advantage_weight: 1.0
  reward_scale: 1.0
