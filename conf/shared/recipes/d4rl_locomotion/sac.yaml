agent:
  critic_lr: 3e-4
  alpha_lr: 3e-4
