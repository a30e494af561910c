agent:
  actor_penalty: 0.2
