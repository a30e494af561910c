# @package _global_
# The agent's published recipe for D4RL's Hopper, HalfCheetah and Walker2d; see docs/agents.md.
defaults:
  - _self_
  - /shared/d4rl_locomotion@_global_: ${agent}

train:
  steps: 1000000
  batch_size: 256
  eval_every: 5000
