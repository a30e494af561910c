agent:
  conservative_weight: 10.0
