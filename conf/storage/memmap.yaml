_target_: rbtool.LazyMemmapStorage
max_size: null  # the most rows to keep; null keeps every row
scratch_dir: null  # where the mapped files go; null is the system's temporary folder
store_once: null  # store an observation once, and not again as a step's successor; null does so for images
