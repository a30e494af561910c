"""Steps in memory for the tests of readers and writers."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rbtool.data import dataset
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    concatenate,
    is_under,
    outcome_fields,
)
from rbtool.formats.catalog import recognise
from rbtool.formats.export import Export
from rbtool.formats.files import DataFiles
from rbtool.formats.memory import from_columns

any_chunk_size = pytest.mark.usefixtures("chunk_size")
"""Runs a test with chunks of one row, of a few rows, and of all."""


def set_chunk_bytes(monkeypatch, chunk_bytes):
    monkeypatch.setattr(dataset, "CHUNK_BYTES", chunk_bytes)


def open_foreign(path, allow_pickle=False):
    """Open a path as its format's reader gives it, or return None if no reader takes it."""
    recognised = recognise(DataFiles.at(Path(path), allow_pickle))
    return recognised and recognised[1]


def make_steps(lengths=(3, 2), endings=("terminated", "truncated")):
    """Step t of episode e observes [10 e + t, -1]. An ending may also be "unfinished"."""
    ids = np.repeat(np.arange(len(lengths)), lengths)
    time = np.concatenate([np.arange(length) for length in lengths])
    is_last = time == np.repeat(lengths, lengths) - 1
    ending = np.repeat(endings, lengths)
    observations = np.stack([10 * ids + time, np.full(len(ids), -1)], 1).astype(np.float32)
    return {
        OBSERVATION: observations,
        ACTION: (np.arange(len(ids), dtype=np.float32)[:, None] + 0.5) / len(ids),
        NEXT_OBSERVATION: observations + np.float32([1, 0]),
        **outcome_fields(
            np.arange(1, len(ids) + 1, dtype=np.float32),
            is_last & (ending == "terminated"),
            is_last & (ending == "truncated"),
        ),
        EPISODE_ID: ids,
    }


def make_export(steps, metadata=None, name="test-v0"):
    """`steps` has episodes one after another, with ids counted from 0."""
    data = from_columns(steps)
    data.metadata = metadata = metadata or Metadata()
    observations, actions = metadata.observation_space, metadata.action_space
    return Export(
        data,
        Path(name),
        {key: (rows.dtype, rows.shape[1:]) for key, rows in steps.items()},
        np.bincount(steps[EPISODE_ID]),
        _space_of(steps, OBSERVATION) if observations is None else observations,
        _space_of(steps, ACTION) if actions is None else actions,
    )


def read_all(data):
    """Every row, once it is clear that the chunks agree, and that a second pass gives the same."""
    chunks = list(data.chunks())
    layouts = [{key: (rows.dtype, rows.shape[1:]) for key, rows in one.items()} for one in chunks]
    assert all(layout == layouts[0] for layout in layouts)
    steps = concatenate(chunks)
    assert_same_steps(concatenate(list(data.chunks())), steps)
    return steps


def assert_same_steps(found, expected):
    assert set(found) == set(expected)
    for key, rows in expected.items():
        np.testing.assert_array_equal(found[key], rows, err_msg=str(key), strict=True)


def first_values(steps, *key):
    """The first value of each row of a field."""
    return steps[key].reshape(len(steps[key]), -1)[:, 0].tolist()


def notes_of(data):
    """The messages of each kind of note, joined."""
    kinds = {note.kind for note in data.notes}
    return {kind: " ".join(n.message for n in data.notes if n.kind == kind) for kind in kinds}


def _space_of(steps, root):
    if root not in steps:
        names = dict.fromkeys(key[len(root)] for key in steps if is_under(key, root))
        return spaces.Dict([(name, _space_of(steps, (*root, name))) for name in names])
    rows = steps[root]
    if rows.dtype.kind == "O":
        return spaces.Text(100, min_length=0)
    if rows.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, rows.shape[1:], rows.dtype)
    if rows.ndim == 1:
        return spaces.Discrete(int(rows.max()) + 1)
    return spaces.Box(int(rows.min()), int(rows.max()), rows.shape[1:], rows.dtype)
