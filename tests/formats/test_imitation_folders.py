import json

import numpy as np
import pytest

from rbtool import InputError
from rbtool.formats.detection import open_dataset
from tests.formats.support import any_chunk_size, first_values, notes_of, read_all, set_chunk_bytes

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def trajectories(**changes):
    """Two episodes, of 3 and 2 steps, as `imitation.data.serialize.save` lays them out."""
    columns = {
        "obs": [[[seen, -1.0] for seen in one] for one in ([0, 1, 2, 3], [10, 11, 12])],
        "acts": [[0, 1, 0], [1, 1]],
        "infos": [["{}"] * 3, ["{}"] * 2],
        "terminal": [True, False],
        "rews": [[1.0, 2.0, 3.0], [4.0, 5.0]],
    } | changes
    return pa.table({name: rows for name, rows in columns.items() if rows is not None})


def save_to_disk(folder, table):
    folder.mkdir(exist_ok=True)
    names = [f"data-0000{row}-of-00002.arrow" for row in range(2)]
    for row, name in enumerate(names):
        with pa.ipc.new_stream(str(folder / name), table.schema) as stream:
            stream.write_table(table.slice(row, 1))
    state = {"_data_files": [{"filename": name} for name in names]}
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text("{}")
    return folder


def as_download(folder, table):
    (folder / "data").mkdir()
    (folder / "README.md").write_text("# Demonstrations")
    pq.write_table(table, folder / "data" / "train-00000-of-00001.parquet")
    return folder


def as_only_split(folder, table):
    (folder / "dataset_dict.json").write_text('{"splits": ["train"]}')
    save_to_disk(folder / "train", table)
    return folder


@any_chunk_size
@pytest.mark.parametrize("write", [save_to_disk, as_download, as_only_split])
def test_each_row_is_an_episode(tmp_path, monkeypatch, chunk_bytes, write):
    set_chunk_bytes(monkeypatch, chunk_bytes)
    data = open_dataset(write(tmp_path, trajectories()))
    steps = read_all(data)
    assert data.format == "imitation"
    assert first_values(steps, "observation") == [0, 1, 2, 10, 11]
    assert first_values(steps, "next", "observation") == [1, 2, 3, 11, 12]
    assert steps["action",].tolist() == [0, 1, 0, 1, 1]
    assert steps["next", "reward"].tolist() == [[1], [2], [3], [4], [5]]
    assert first_values(steps, "next", "terminated") == [0, 0, 1, 0, 0]
    assert first_values(steps, "next", "truncated") == [0, 0, 0, 0, 1]
    assert steps["collector", "traj_ids"].tolist() == [0, 0, 0, 1, 1]
    assert "ends_not_told_apart" in notes_of(data)


def test_infos_tell_time_limits_from_terminals(tmp_path):
    lasts = [json.dumps({"TimeLimit.truncated": flag}) for flag in (True, False)]
    infos = [["{}", "{}", lasts[0]], ["{}", lasts[1]]]
    table = trajectories(infos=infos, terminal=[True, True], rews=None)
    data = open_dataset(save_to_disk(tmp_path, table))
    steps = read_all(data)
    assert np.flatnonzero(steps["next", "truncated"]).tolist() == [2]
    assert np.flatnonzero(steps["next", "terminated"]).tolist() == [4]
    assert not data.notes and ("next", "reward") not in steps


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"acts": [[0, 1], [1, 1]]}, "'acts' in an episode of .* has 2 rows"),
        ({"acts": [[], [1, 1]]}, "'acts' is not a list of numbers"),
        ({"acts": None}, "not imitation's.*to_parquet"),
    ],
)
def test_other_content_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_all(open_dataset(save_to_disk(tmp_path, trajectories(**changes))))


def test_several_splits_and_damaged_files_are_refused(tmp_path):
    as_only_split(tmp_path, trajectories())
    test = save_to_disk(tmp_path / "test", trajectories())
    with pytest.raises(InputError, match="Name one, such as"):
        open_dataset(tmp_path)
    (test / "data-00001-of-00002.arrow").write_bytes(b"not Arrow")
    with pytest.raises(InputError, match="is damaged"):
        read_all(open_dataset(test))
