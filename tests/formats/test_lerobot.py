import json

import numpy as np
import pytest

from rbtool import InputError
from rbtool.jobs.inspect_buffer import inspect_buffer
from tests.formats.support import (
    any_chunk_size,
    first_values,
    notes_of,
    open_foreign,
    read_all,
)

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

TEMPLATES = {
    "v3.0": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "v2.1": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
}


def write_lerobot(folder, version="v3.0", columns=(), features=(), lengths=(3, 2), **changes):
    """Two episodes, of 3 and 2 frames."""
    arrays = {
        "observation.state": np.float32([[seen, -1] for seen in (0, 1, 2, 10, 11)]),
        "action": np.float32([[0], [1], [2], [3], [4]]),
        "timestamp": np.float32([0, 0.5, 1, 0, 0.5]),
        "frame_index": np.array([0, 1, 2, 0, 1]),
        "episode_index": np.array([0, 0, 0, 1, 1]),
        "index": np.arange(5),
        "task_index": np.zeros(5, int),
    } | dict(columns)
    declared = {
        name: {"dtype": rows.dtype.name, "shape": list(rows.shape[1:]) or [1], "names": None}
        for name, rows in arrays.items()
    }
    declared["observation.state"]["names"] = ["x", "y"]
    declared["action"]["names"] = {"motors": ["grip"]}
    declared["observation.images.top"] = {"dtype": "video", "shape": [96, 96, 3]}
    info = {"codebase_version": version, "fps": 2, "total_episodes": 2, "total_frames": 5}
    info |= {"data_path": TEMPLATES.get(version), "features": declared | dict(features)}
    (folder / "meta" / "episodes" / "chunk-000").mkdir(parents=True)
    (folder / "meta" / "info.json").write_text(json.dumps(info | changes))

    table = pa.table({name: rows.tolist() for name, rows in arrays.items()})
    episodes = [{"episode_index": index, "length": size} for index, size in enumerate(lengths)]
    data = folder / "data" / "chunk-000"
    data.mkdir(parents=True)
    if version == "v3.0":
        pq.write_table(table, data / "file-000.parquet", row_group_size=2)
        listing = folder / "meta" / "episodes" / "chunk-000" / "file-000.parquet"
        pq.write_table(pa.Table.from_pylist(episodes), listing)
    else:
        pq.write_table(table[:3], data / "episode_000000.parquet")
        pq.write_table(table[3:], data / "episode_000001.parquet")
        (folder / "meta" / "episodes.jsonl").write_text("\n".join(map(json.dumps, episodes)))
    return folder


@any_chunk_size
@pytest.mark.parametrize("version", TEMPLATES)
def test_a_teleoperation_recording(tmp_path, version):
    data = open_foreign(write_lerobot(tmp_path, version))
    steps = read_all(data)
    assert steps["observation",].dtype == np.float32
    assert steps["action",].tolist() == [[0], [1], [2], [3], [4]]
    assert first_values(steps, "next", "observation") == [1, 2, 2, 11, 11]
    assert first_values(steps, "next", "missing") == [0, 0, 1, 0, 1]
    assert first_values(steps, "next", "truncated") == [0, 0, 1, 0, 1]
    assert not steps["next", "terminated"].any()
    assert steps["collector", "traj_ids"].tolist() == [0, 0, 0, 1, 1]
    assert steps["frame_index",].tolist() == [0, 1, 2, 0, 1]
    np.testing.assert_array_equal(steps["timestamp",], np.array([0, 0.5, 1, 0, 0.5]), strict=True)
    assert (data.metadata.observation_names, data.metadata.action_names) == (["x", "y"], ["grip"])
    assert set(notes_of(data)) == {"skipped_videos", "ends_not_recorded"}
    assert "'observation.images.top'" in notes_of(data)["skipped_videos"]


@any_chunk_size
def test_only_an_episodes_last_row_ends_it(tmp_path):
    columns = {"next.done": np.bool_([0, 1, 1, 0, 0]), "next.success": np.bool_([0, 0, 1, 0, 0])}
    data = open_foreign(write_lerobot(tmp_path, columns=columns))
    steps = read_all(data)
    assert first_values(steps, "next", "terminated") == [0, 0, 1, 0, 0]
    assert first_values(steps, "next", "truncated") == [0, 0, 0, 0, 1]
    assert first_values(steps, "next", "success") == [0, 0, 1, 0, 0]
    assert [note.rows for note in data.notes if note.kind == "terminal_before_end"] == [[1]]


@pytest.mark.parametrize(
    ("columns", "terminated"),
    [
        ({"next.reward": [1, 1, 1, 1, 1]}, [0, 0]),
        ({"next.reward": [0, 0, 1, 0, 0]}, [1, 0]),
        ({"next.reward": [0, 1, 1, 0, 1]}, [0, 0]),
        ({"next.reward": [1, 1, 1, 1, 1], "next.success": [0, 1, 0, 0, 1]}, [0, 1]),
        ({"next.done": [0, 0, 0, 0, 1]}, [0, 1]),
    ],
    ids=["time limits", "paid on success", "paid earlier", "successes", "replay buffer"],
)
def test_done_alone_is_terminal_only_with_a_sign_of_that(tmp_path, columns, terminated):
    columns = {"next.done": [0, 0, 1, 0, 1]} | columns
    write_lerobot(tmp_path, columns={name: np.float32(rows) for name, rows in columns.items()})
    steps = read_all(open_foreign(tmp_path))
    assert steps["next", "terminated"][[2, 4], 0].tolist() == terminated
    assert (~steps["next", "truncated"])[[2, 4], 0].tolist() == terminated


def test_a_schema_makes_every_done_terminal(tmp_path):
    write_lerobot(tmp_path, columns={"next.done": np.bool_([0, 0, 1, 0, 1])})
    assert inspect_buffer(tmp_path)["terminated"] == 0
    assert inspect_buffer(tmp_path, schema={"ends": "terminal"})["terminated"] == 2


def test_rewards_and_both_kinds_of_end(tmp_path):
    columns = {
        "next.reward": np.float32([1, 2, 3, 4, 5]),
        "next.done": np.bool_([0, 0, 1, 0, 1]),
        "next.truncated": np.bool_([0, 0, 1, 0, 0]),
    }
    report = inspect_buffer(write_lerobot(tmp_path, columns=columns))
    names = ("format", "steps", "transitions", "terminated", "truncated")
    assert [report[name] for name in names] == ["lerobot", 5, 4, 1, 1]
    assert report["return"]["mean"] == 7.5


def test_several_observations_nest(tmp_path):
    columns = {"observation.keypoints": np.arange(20.0).reshape(5, 2, 2)}
    data = open_foreign(write_lerobot(tmp_path, columns=columns))
    steps = read_all(data)
    assert first_values(steps, "observation", "state") == [0, 1, 2, 10, 11]
    assert steps["next", "observation", "keypoints"][0].tolist() == [[4, 5], [6, 7]]
    assert data.metadata.observation_names is None


@pytest.mark.parametrize("version", TEMPLATES)
def test_totals_that_disagree_with_the_data(tmp_path, version):
    folder = write_lerobot(tmp_path, version, lengths=(3, 4), total_frames=7, total_episodes=3)
    data = open_foreign(folder)
    read_all(data)
    message = notes_of(data)["metadata_mismatch"]
    assert "total_frames as 7, and the data has 5" in message
    assert "total_episodes as 3, and the data has 2" in message
    assert "episode 1, with 2 frames for 4" in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data_path": "../{file_index}.parquet"}, "outside the dataset"),
        ({"data_path": "/{file_index}.parquet"}, "outside the dataset"),
        ({"data_path": "frames/{file_index}.parquet"}, "no file like frames/"),
        ({"version": "v1.6"}, "reads v2 and v3"),
        ({"features": {"effort": {"dtype": "float32", "shape": [2]}}}, "lacks 'effort'"),
        ({"features": {"action": {"dtype": "float32", "shape": [2]}}}, r"\[1\], .* declares \[2\]"),
        ({"features": {"action": {"dtype": "float32", "shape": [10**12]}}}, "limit"),
        ({"features": {"action": {"dtype": "bool", "shape": [1]}}}, "declares bool"),
    ],
)
def test_bad_datasets_are_refused(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        read_all(open_foreign(write_lerobot(tmp_path, **changes)))


def test_other_folders_are_not_claimed(tmp_path):
    assert open_foreign(tmp_path) is None
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta" / "info.json").write_text("{}")
    assert open_foreign(tmp_path) is None
