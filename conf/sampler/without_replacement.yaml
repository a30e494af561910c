_target_: rbtool.SamplerWithoutReplacement
drop_last: false  # leave out a short batch at the end of a pass
shuffle: true  # false takes them in the order of the storage
