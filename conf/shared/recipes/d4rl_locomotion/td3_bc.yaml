agent:
  reward_scale: 1.0
