_target_: rbtool.LazyTensorStorage
max_size: null  # the most rows to keep; null keeps every row
store_once: null  # store an observation once, and not again as a step's successor; null does so for images
