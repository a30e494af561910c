_target_: rbtool.CsvLogger
