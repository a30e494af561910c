_target_: rbtool.SliceSampler
slice_len: 8  # steps in a slice; null to go by num_slices
num_slices: null
traj_key: null  # null is [collector, traj_ids] or episode
end_key: null  # null is the done, terminated and truncated flags under next
strict_length: true  # false also draws episodes that are shorter than a slice
flatten: false
