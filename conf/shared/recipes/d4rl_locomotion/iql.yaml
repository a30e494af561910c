agent:
  actor_decay_steps: ${train.steps}
  reward_scale: return_range
