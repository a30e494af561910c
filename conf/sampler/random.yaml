_target_: rbtool.RandomSampler
