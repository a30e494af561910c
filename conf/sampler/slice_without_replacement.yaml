_target_: rbtool.SliceSamplerWithoutReplacement
slice_len: null  # steps in a slice; 8 unless this or num_slices is set
num_slices: null
traj_key: null  # null is collector.traj_ids, traj_ids or episode
end_key: null  # null is the done, terminated and truncated flags under next
strict_length: true  # false also draws episodes that are shorter than a slice
flatten: false
drop_last: false  # leave out a short batch at the end of a pass
shuffle: true
