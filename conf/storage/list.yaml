_target_: rbtool.ListStorage
max_size: null  # null keeps every row
