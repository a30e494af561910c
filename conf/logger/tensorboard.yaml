# Logs to TensorBoard, as well as to the metrics.csv that every run has.
_target_: rbtool.TensorBoardLogger
