_target_: rbtool.PrioritizedSliceSampler
alpha: 0.6
beta: 0.4
beta_end: null  # where beta arrives after beta_steps samples; null is no annealing
beta_steps: null
eps: 1.0e-8
reduction: max  # max, min, mean, median or sum
slice_len: null  # steps in a slice; 8 unless this or num_slices is set
num_slices: null
traj_key: null  # null is collector.traj_ids, traj_ids or episode
end_key: null  # null is the done, terminated and truncated flags under next
strict_length: true  # false also draws episodes that are shorter than a slice
flatten: false
