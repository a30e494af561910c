_target_: rbtool.Collector
