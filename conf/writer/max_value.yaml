# Needs storage.max_size.
_target_: rbtool.MaxValueWriter
rank_key: next.reward
reduction: sum  # max, min, mean, median or sum
