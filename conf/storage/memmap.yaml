_target_: rbtool.LazyMemmapStorage
max_size: null  # null keeps every row
scratch_dir: null  # null is the system's temporary folder
store_once: null  # share observations between steps; null does so for images
