agent:
  actor_lr: 3e-4
