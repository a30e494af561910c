"""Seconds to open a Minari dataset and read every step: READER FOLDER STEPS."""

import sys
import time
from pathlib import Path

import minari

from rbtool.data.steps import count_rows
from rbtool.sources import open_source

reader, folder, steps = sys.argv[1:]


def read():
    if reader == "rbtool":
        return sum(map(count_rows, open_source(folder).chunks()))
    episodes = minari.MinariDataset(Path(folder) / "data").iterate_episodes()
    return sum(len(episode.rewards) for episode in episodes)


assert read() == int(steps)  # This also takes lazy imports and the disk out of the timing.
start = time.perf_counter()
read()
print(time.perf_counter() - start)
