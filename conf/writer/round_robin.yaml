_target_: rbtool.RoundRobinWriter
