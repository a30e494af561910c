_target_: rbtool.ListStorage
max_size: null  # the most rows to keep; null keeps every row
