_target_: rbtool.RandomPolicy
