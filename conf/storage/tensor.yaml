_target_: rbtool.LazyTensorStorage
max_size: null  # null keeps every row
store_once: null  # share observations between steps; null does so for images
