import json

import numpy as np
import pytest
from gymnasium import spaces

from rbtool import InputError
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.steps import ACTION, MISSING, NEXT_OBSERVATION, OBSERVATION
from rbtool.formats.minari.reading import open_minari
from rbtool.formats.minari.writing import write_minari
from tests.formats.support import (
    any_chunk_size,
    assert_same_steps,
    first_values,
    make_export,
    make_steps,
    read_all,
    set_chunk_bytes,
)

SPACES = {
    "observation_space": spaces.Box(-np.inf, np.inf, (2,)),
    "action_space": spaces.Box(0, 1, (1,)),
}


def written(tmp_path, steps, name="test-v0", **metadata):
    losses = write_minari(make_export(steps, Metadata(**SPACES | metadata), name), tmp_path / "out")
    return open_minari(tmp_path / "out"), " ".join(losses)


@any_chunk_size
def test_steps_and_metadata_read_back(tmp_path, monkeypatch, chunk_bytes):
    set_chunk_bytes(monkeypatch, chunk_bytes)
    steps = make_steps((7, 1, 4), ("terminated", "truncated", "truncated"))
    steps["info", "x"], steps["next", "info", "x"] = np.arange(12), np.arange(1, 13)
    metadata = {
        "env": EnvRecipe(
            "Pendulum-v1",
            {"g": 9.0, "max_episode_steps": 50},
            [{"_target_": "gymnasium.wrappers.ClipAction"}],
        ),
        "reference_scores": [-5.0, 5.0],
        "action_names": ["push"],
    }
    data, losses = written(tmp_path, steps, **metadata)
    assert_same_steps(read_all(data), steps)
    assert {name: getattr(data.metadata, name) for name in SPACES | metadata} == SPACES | metadata
    assert (losses, data.notes) == ("", [])


@pytest.mark.parametrize(("name", "dataset_id"), [("a-v3", "a-v3"), ("my run.1", "my-run-1-v0")])
def test_the_id_comes_from_the_name(tmp_path, name, dataset_id):
    written(tmp_path, make_steps(), name)
    entries = json.loads((tmp_path / "out" / "data" / "metadata.json").read_text())
    assert entries["dataset_id"] == dataset_id


@any_chunk_size
def test_lost_successors_stay_flagged(tmp_path, monkeypatch, chunk_bytes):
    set_chunk_bytes(monkeypatch, chunk_bytes)
    steps = make_steps()
    steps[MISSING] = np.array([[1], [0], [0], [0], [1]], bool)
    steps[NEXT_OBSERVATION][[0, 4]] = steps[OBSERVATION][[0, 4]]
    data, losses = written(tmp_path, steps)
    assert_same_steps(read_all(data), steps)
    assert losses.startswith("No successor is known for 2 steps")
    assert "differ" not in losses


@any_chunk_size
def test_what_minari_cannot_hold_is_said(tmp_path, monkeypatch, chunk_bytes):
    set_chunk_bytes(monkeypatch, chunk_bytes)
    steps = make_steps(endings=("unfinished", "terminated"))
    steps[NEXT_OBSERVATION][0] = 99
    steps |= {
        ("timestamp",): np.arange(5.0),
        ("next", "cost"): np.arange(5),
        ("info", "x"): np.zeros(5),
        ("next", "info", "x"): np.ones(5),
        ("remark",): np.array(list("abcde"), object),
    }
    data, losses = written(tmp_path, steps, action_space=None, env=EnvRecipe("Unknown-v0"))
    found = read_all(data)
    assert first_values(found, "next", "truncated") == [0, 0, 1, 0, 0]
    assert first_values(found, "info", "timestamp") == [0, 1, 2, 3, 4]
    assert first_values(found, "next", "info", "cost") == [0, 1, 2, 3, 4]
    for words in (
        "no place for them: 'remark'",
        "1 unfinished episode as",
        "In 1 step the successor differs",
        "replace 'next.info.x'",
        "repeated in 'timestamp', 'cost'",
        "no action space",
        "no entry point for Unknown-v0",
    ):
        assert words in losses


@pytest.mark.parametrize(
    ("space", "actions", "message"),
    [
        (spaces.Box(0, 1, (3,)), np.ones((5, 1)), "does not match the data's action space"),
        (spaces.Sequence(spaces.Discrete(2)), np.ones(5, object), "cannot hold a Sequence"),
        (spaces.Text(3), np.array(["a\0"] * 5, object), "NUL character"),
    ],
)
def test_data_that_cannot_go_there_is_refused(tmp_path, space, actions, message):
    with pytest.raises(InputError, match=message):
        written(tmp_path, make_steps() | {ACTION: actions}, action_space=space)
