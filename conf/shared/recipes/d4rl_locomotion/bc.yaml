agent:
  hidden_sizes: [256, 256]
  average_steps: 1
  loss: likelihood
  actor_lr: 3e-4
