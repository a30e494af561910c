_target_: rbtool.PrioritizedSampler
alpha: 0.6  # how strongly priorities count; 0 is uniform sampling
beta: 0.4  # how far importance weights correct for that; 1 is fully
beta_end: null  # where beta arrives after beta_steps samples; null is no annealing
beta_steps: null
eps: 1.0e-8  # added to each priority, so that every row can be drawn
reduction: max  # how a row's several priorities become one: max, min, mean, median or sum
