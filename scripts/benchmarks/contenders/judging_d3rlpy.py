"""Seconds for 460 backups of d3rlpy's FQE, scaled up from 20. Argument: a dataset's file."""

import sys
import time
from pathlib import Path

import d3rlpy

BACKUPS, TIMED_BACKUPS = 460, 20

with Path(sys.argv[1]).open("rb") as file:
    data = d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())
policy = d3rlpy.algos.IQLConfig().create("cpu:0")
policy.build_with_dataset(data)
config = d3rlpy.ope.FQEConfig()
estimator = d3rlpy.ope.FQE(algo=policy, config=config, device="cpu:0")
silent = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
estimator.fit(data, 100, 100, **silent)

updates, start = TIMED_BACKUPS * config.target_update_interval, time.perf_counter()
estimator.fit(data, updates, updates, **silent)
print((time.perf_counter() - start) * BACKUPS / TIMED_BACKUPS)
