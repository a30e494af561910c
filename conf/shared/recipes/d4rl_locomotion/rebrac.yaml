# The two penalties were tuned for each dataset, so tune them for yours.
agent:
  reward_scale: 1.0
  hidden_sizes: [256, 256, 256]
train:
  batch_size: 1024
