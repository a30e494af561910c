_target_: rbtool.Collector
total_frames: 10000
frames_per_batch: 1000
