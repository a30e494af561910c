_target_: rbtool.LazyTensorStorage
max_size: null  # null keeps every row
