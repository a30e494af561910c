_target_: rbtool.PrioritizedSampler
alpha: 0.6
beta: 0.4
beta_end: null  # where beta arrives after beta_steps samples; null is no annealing
beta_steps: null
eps: 1.0e-8
reduction: max  # max, min, mean, median or sum
