agent:
  reward_scale: 1.0
  critic_lr: 3e-4
  alpha_lr: 3e-4
