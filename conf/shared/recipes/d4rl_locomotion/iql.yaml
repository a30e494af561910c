agent:
  hidden_sizes: [256, 256]
  average_steps: 1
  actor_lr: 3e-4
  critic_lr: 3e-4
  polyak_rate: 0.005
  advantage_weight: 3.0
  actor_decay_steps: ${train.steps}
  reward_scale: return_range
