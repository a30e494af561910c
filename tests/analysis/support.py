"""A clean dataset to spoil, and a reader with chunks of any size."""

import re
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rbtool.data.dataset import Dataset
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    TIMESTAMP,
    count_rows,
    outcome_fields,
    take_rows,
)
from tests.helpers import ROOT

LENGTHS = [50, 61, 72, 83, 94, 105]
ENDS = np.cumsum(LENGTHS) - 1


class Chunked(Dataset):
    format = "test"

    def __init__(self, steps, size, metadata=None):
        super().__init__(Path("test"), metadata)
        self.steps, self.size = steps, size

    def chunks(self):
        for start in range(0, count_rows(self.steps), self.size):
            yield take_rows(self.steps, slice(start, start + self.size))


def walks(lengths=LENGTHS, seed=0):
    """Random walks from random starts. Each pays its number a step, and is terminal."""
    random, ids = np.random.default_rng(seed), np.repeat(np.arange(len(lengths)), lengths)
    paths = [
        np.float32(random.normal(0, 3, 3) + random.normal(0, 0.05, (n + 1, 3)).cumsum(0))
        for n in lengths
    ]
    ends = np.diff(ids, append=-1) != 0
    return {
        OBSERVATION: np.concatenate([path[:-1] for path in paths]),
        ACTION: random.uniform(-1, 1, (len(ids), 1)).astype(np.float32),
        NEXT_OBSERVATION: np.concatenate([path[1:] for path in paths]),
        **outcome_fields(np.float32(ids), ends, np.zeros_like(ends)),
        TIMESTAMP: 1.7e9 + 60.0 * np.arange(len(ids)),
        EPISODE_ID: ids,
    }


def interleaved(steps):
    ids = steps[EPISODE_ID]
    return take_rows(
        steps, np.argsort(np.arange(len(ids)) - np.searchsorted(ids, ids), stable=True)
    )


def recorded():
    return Metadata(spaces.Box(-50, 50, (3,)), spaces.Box(-1, 1, (1,)))


def save(folder, steps, metadata=None):
    with FolderWriter(Path(folder)) as writer:
        writer.commit([steps], metadata=metadata or recorded())
    return folder


def documented_kinds():
    pages = "\n".join(
        (ROOT / "docs" / f"{name}.md").read_text("utf-8")
        for name in ("inspecting", "logs", "interchange")
    )
    tables = "".join(re.findall(r"^\| Kind \|.*\n(?:\|.*\n?)+", pages, re.MULTILINE))
    return {
        kind for row in tables.splitlines() for kind in re.findall(r"`(\w+)`", row.split("|")[1])
    }


def rows_of(problems):
    return {kind: list(problem.rows) for kind, problem in problems.items()}
