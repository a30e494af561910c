"""Trains one of d3rlpy's agents, and lists its saved policies with their updates and seconds.

Arguments: the agent, the dataset, the actions' bound, the seed, and the seconds that it may take.
"""

import json
import sys
import time
from pathlib import Path

FIRST_UPDATES = 250


def main(agent: str, log: str, bound: str, seed: str, patience: str) -> None:
    started = time.perf_counter()
    import d3rlpy

    from scripts.score_tables.d3rlpy_run import CONTINUOUS

    d3rlpy.seed(int(seed))
    with Path(log).open("rb") as file:
        data = d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())
    config, options = CONTINUOUS[agent]
    high = [float(bound)] * data.dataset_info.action_size
    algorithm = config(
        batch_size=256,
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        action_scaler=d3rlpy.preprocessing.MinMaxActionScaler([-one for one in high], high),
        **options,
    ).create("cpu:0")
    silent = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    saved = []
    for epoch, _ in algorithm.fitter(data, 10**9, FIRST_UPDATES, **silent):
        seconds, updates = time.perf_counter() - started, epoch * FIRST_UPDATES
        is_last = seconds > float(patience)
        if is_last or epoch.bit_count() == 1:
            saved.append((updates, seconds, str(Path(log).with_name(f"{agent}-{updates}.pt"))))
            algorithm.save_policy(saved[-1][2])
            started = time.perf_counter() - seconds
        if is_last:
            break
    print(json.dumps(saved))


if __name__ == "__main__":
    main(*sys.argv[1:])
