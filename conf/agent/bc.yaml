# Behaviour cloning; see docs/agents.md.
_target_: rbtool.BC
hidden_sizes: [128, 128]
history: null  # how many of the latest observations and actions the policy remembers
encoder: null  # a torch module of your own, before the hidden layers; see docs/new-methods.md
average_steps: 1000  # the most updates that the policy's weights are averaged over; 1 is off
actor_lr: 2e-3
loss: null  # absolute or likelihood; null is absolute, or likelihood for discrete actions
