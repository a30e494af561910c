import json

import h5py
import numpy as np
import pytest

from rbtool import InputError
from rbtool.data.metadata import EnvRecipe
from rbtool.data.steps import MISSING, REWARD
from rbtool.jobs.inspect_buffer import inspect_buffer
from tests.formats.support import (
    any_chunk_size,
    first_values,
    notes_of,
    open_foreign,
    read_all,
)


def write_demos(path, without=()):
    """Demos 2 and 10, of three steps and two. Success holds from each one's second step."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        arguments = {"env_name": "Lift", "type": 1, "env_kwargs": {"robots": ["Panda"]}}
        data.attrs.update(total=5, env_args=json.dumps(arguments))
        for number, length in [(10, 2), (2, 3)]:
            demo, time = data.create_group(f"demo_{number}"), np.arange(length)
            demo.attrs["num_samples"] = length
            arrays = {
                "obs/pos": 10.0 * number + time[:, None],
                "next_obs/pos": 10.0 * number + time[:, None] + 1,
                "actions": np.zeros((length, 7)),
                "rewards": time * 0.5,
                "dones": np.minimum(time, 1),
                "states": np.ones((length, 4)),
            }
            for name, rows in arrays.items():
                if name.split("/")[0] not in without:
                    demo[name] = rows
        file["mask/train"], file["mask/valid"] = np.bytes_(["demo_2"]), np.bytes_(["demo_10"])
    return path


def test_published_file(datasets):
    report = inspect_buffer(datasets / "robomimic" / "dataset_5demos.hdf5")
    names = ("format", "steps", "episodes", "truncated", "return")
    assert [report[name] for name in names] == ["robomimic", 1054, 5, 5, None]
    assert report["fields"]["info.states.articulation.robot.root_pose"]["shape"] == [7]
    assert "metadata_mismatch" not in {problem["kind"] for problem in report["problems"]}


@any_chunk_size
def test_groups_are_episodes_whatever_dones_says(tmp_path):
    steps = read_all(data := open_foreign(write_demos(tmp_path / "a")))
    assert first_values(steps, "collector", "traj_ids") == [2, 2, 2, 10, 10]
    assert first_values(steps, "next", "observation", "pos") == [21, 22, 23, 101, 102]
    assert first_values(steps, "next", "reward") == [0, 0.5, 1, 0, 0.5]
    assert first_values(steps, "next", "terminated") == [0] * 5
    assert first_values(steps, "next", "truncated") == [0, 0, 1, 0, 1]
    assert first_values(steps, "info", "dones") == [0, 1, 1, 0, 1]
    assert first_values(steps, "split", "valid") == [0, 0, 0, 1, 1]
    assert MISSING not in steps
    assert data.metadata.env == EnvRecipe("Lift", {"robots": ["Panda"]})
    assert [(note.kind, "'dones'" in note.message) for note in data.notes] == [
        ("inferred_episode_ends", True)
    ]


@any_chunk_size
def test_without_rewards_or_successors(tmp_path):
    steps = read_all(open_foreign(write_demos(tmp_path / "a", ["rewards", "dones", "next_obs"])))
    assert REWARD not in steps
    assert first_values(steps, "next", "observation", "pos") == [21, 22, 22, 101, 101]
    assert first_values(steps, "next", "missing") == [0, 0, 1, 0, 1]


def test_a_raw_recordings_states_are_not_observations(tmp_path):
    data = open_foreign(write_demos(tmp_path / "a", ["obs", "next_obs", "rewards", "dones"]))
    assert "observation" not in {key[0] for key in read_all(data)}
    assert "dataset_states_to_obs" in notes_of(data)["no_observations"]


def test_declarations_that_disagree_are_reported(tmp_path):
    with h5py.File(write_demos(tmp_path / "a"), "a") as file:
        file["data"].attrs.update(total=9, env_args="{")
        file["data/demo_10"].attrs["num_samples"] = 4
        file["mask/old"] = np.bytes_(["demo_3"])
        del file["data/demo_10/states"]
    steps = read_all(data := open_foreign(tmp_path / "a"))
    notes = notes_of(data)
    for words in ("a total of 9, and holds 5 steps", "'num_samples'", "'demo_3'"):
        assert words in notes["metadata_mismatch"]
    assert "'env_args'" in notes["skipped_metadata"]
    assert "'states' (not in every episode)" in notes["skipped_fields"]
    assert ("info", "states") not in steps


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("rewards", np.ones(1), "rewards' in .* has 1 row, and 'data/demo_10/actions' has 2"),
        ("actions", None, "'data/demo_10' in .* has no 'actions'"),
        ("actions", np.ones((2, 6)), r"Episode 10 .* 'action' has the shape \[6\], not \[7\]"),
        ("rewards", None, "Episode 10 .* lacks 'next.reward'"),
    ],
)
def test_bad_demos_name_the_cause(tmp_path, name, rows, message):
    with h5py.File(write_demos(tmp_path / "a"), "a") as file:
        del file["data/demo_10"][name]
        if rows is not None:
            file["data/demo_10"][name] = rows
    with pytest.raises(InputError, match=message):
        read_all(open_foreign(tmp_path / "a"))
