# Keeps the rows with the highest rank_key. It needs storage.max_size.
_target_: rbtool.MaxValueWriter
rank_key: next.reward
reduction: sum  # how a row's several values become one rank: max, min, mean, median or sum
