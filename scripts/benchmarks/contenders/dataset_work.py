"""Writes the datasets suite's random walks: KIND PATH STEPS EPISODE_LENGTH."""

import os
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rbtool.buffers.workload import ACTION_SIZE, OBSERVATION_SIZE
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.data.metadata import Metadata
from rbtool.data.steps import ACTION, EPISODE_ID, NEXT_OBSERVATION, OBSERVATION, outcome_fields

OBSERVATIONS = spaces.Box(-np.inf, np.inf, (OBSERVATION_SIZE,))
ACTIONS = spaces.Box(-1, 1, (ACTION_SIZE,))
LOGGED_OBSERVATIONS = 4
LONG_SCHEMA = """
long: {name: tag, value: value}
time: {every: 15s}
where: TIC.MODE == "AUTO"
observation: "*.PV"
action: TIC.SP
reward: "-abs(next.TI0.PV) - abs(TIC.SP - prev.TIC.SP)"
"""


def episodes(steps, length):
    """Each one's observations with the final one, actions, rewards and truncations."""
    rng, ends = np.random.default_rng(0), np.arange(length) == length - 1
    for _ in range(steps // length):
        observations = rng.standard_normal((length + 1, OBSERVATION_SIZE), np.float32).cumsum(0)
        actions = 2 * rng.random((length, ACTION_SIZE), np.float32) - 1
        yield observations, actions, rng.random(length, np.float32), ends


def write_buffer(path, walks):
    chunks = (
        {
            OBSERVATION: observations[:-1],
            ACTION: actions,
            NEXT_OBSERVATION: observations[1:],
            **outcome_fields(rewards, np.zeros_like(ends), ends),
            EPISODE_ID: np.full(len(ends), number),
        }
        for number, (observations, actions, rewards, ends) in enumerate(walks)
    )
    with FolderWriter(path) as writer:
        writer.commit(chunks, metadata=Metadata(OBSERVATIONS, ACTIONS))


def write_minari(path, walks):
    """By Minari itself, so that the file is laid out as published ones are."""
    import minari
    from minari.data_collector import EpisodeBuffer

    os.environ["MINARI_DATASETS_PATH"] = str(path.parent)
    buffers = [
        EpisodeBuffer(
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminations=np.zeros_like(ends),
            truncations=ends,
        )
        for observations, actions, rewards, ends in walks
    ]
    with warnings.catch_warnings(action="ignore"):  # It asks for an author and the like.
        minari.create_dataset_from_buffers(
            path.name, buffers, observation_space=OBSERVATIONS, action_space=ACTIONS
        )


def write_csv(path, walks):
    """As narrow as a person's own log usually is, and with no successors."""
    import pyarrow as pa
    from pyarrow import csv

    with path.open("wb") as file:
        for number, (observations, actions, rewards, ends) in enumerate(walks):
            columns = {f"obs_{n}": observations[:-1, n] for n in range(LOGGED_OBSERVATIONS)}
            columns |= {"action": actions[:, 0], "reward": rewards, "truncated": ends}
            columns["episode"] = np.full(len(ends), number)
            csv.write_csv(pa.table(columns), file, csv.WriteOptions(include_header=number == 0))


def write_long(path, walks, by_tag):
    """A historian's export, with a row for each step. Its schema is saved beside it.

    Ten sensors, a setpoint and a mode take turns, a second apart. One reading in 5,000 is bad.
    """
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    tags, start, parts = pa.array([*(f"TI{n}.PV" for n in range(10)), "TIC.SP", "TIC.MODE"]), 0, []
    for observations, _, rewards, _ in walks:
        rows = start + np.arange(len(rewards))
        turn, start = rows % len(tags), start + len(rows)
        readings = pa.array(observations[rows - rows[0], turn].round(2)).cast("string")
        modes = pc.if_else(rows % 100_000 < 2000, "MAN", "AUTO")
        columns = {
            "timestamp": np.datetime64("2025-01-01") + rows.astype("timedelta64[s]"),
            "tag": tags.take(turn),
            "value": pc.if_else(turn < len(tags) - 1, readings, modes),
            "quality": pc.if_else(rewards < 2e-4, "Bad", "Good"),
        }
        parts.append(pa.table(columns))
    whole = pa.concat_tables(parts)
    if by_tag:
        whole = pa.concat_tables(whole.filter(pc.field("tag") == tag) for tag in tags)
    csv.write_csv(whole, path, csv.WriteOptions(quoting_style="none"))
    path.with_suffix(".yaml").write_text(LONG_SCHEMA)


kind, path, steps, length = sys.argv[1:]
write = {
    "buffer": write_buffer,
    "minari": write_minari,
    "csv": write_csv,
    "long-by-time": partial(write_long, by_tag=False),
    "long-by-tag": partial(write_long, by_tag=True),
}[kind]
write(Path(path), episodes(int(steps), int(length)))
