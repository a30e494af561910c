# Behaviour cloning; see docs/agents.md.
_target_: rbtool.BC
hidden_sizes: [256, 256]
actor_lr: 1e-3
