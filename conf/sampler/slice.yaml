_target_: rbtool.SliceSampler
slice_len: null  # steps in a slice; 8 unless this or num_slices is set
num_slices: null  # slices in a batch, in place of slice_len
traj_key: null  # the field of episode ids; null looks for collector.traj_ids, traj_ids or episode
end_key: null  # the flag that ends an episode; null is done, terminated or truncated under next
strict_length: true  # false also draws episodes that are shorter than a slice
min_length: null  # the fewest steps that a slice may have before its padding; null is all of them
flatten: false  # true gives one row a step, in place of [slices, steps]
