_target_: rbtool.CompressedStorage
max_size: null  # null keeps every row
compression_level: 3  # of zstd, from 1 to 22
