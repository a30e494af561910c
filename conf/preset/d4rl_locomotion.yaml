# @package _global_
# The agent's published recipe for D4RL's Hopper, HalfCheetah and Walker2d; see docs/agents.md.
# What differs by agent is in shared/recipes/.
train:
  steps: 1000000
  batch_size: 256
  eval_every: 5000
