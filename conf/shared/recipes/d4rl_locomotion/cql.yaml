agent:
  average_steps: 1
  reach: 1.0
  polyak_rate: 0.005
  action_samples: 10
  reward_scale: 1.0
  hidden_sizes: [256, 256, 256]
  actor_lr: 3e-5
  alpha_lr: 3e-5
  critic_lr: 3e-4
  conservative_weight: 10.0
  orthogonal_init: true
