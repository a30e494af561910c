# Beside metrics.csv, which every run has.
_target_: rbtool.TensorBoardLogger
