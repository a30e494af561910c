# The two penalties were tuned for each dataset, so tune them for yours.
agent:
  average_steps: 1
  actor_lr: 1e-3
  critic_lr: 1e-3
  polyak_rate: 0.005
  actor_penalty: 0.05
  reward_scale: 1.0
  hidden_sizes: [256, 256, 256]
train:
  batch_size: 1024
