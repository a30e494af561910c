_target_: rbtool.CompressedStorage
max_size: null  # the most rows to keep; null keeps every row
compression_level: 3  # zstd's level, from 1 (fastest) to 22 (smallest)
