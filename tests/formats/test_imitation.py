import json
import zipfile

import numpy as np
import pytest

from rbtool import InputError
from rbtool.data import limits
from rbtool.jobs.inspect_buffer import inspect_buffer
from rbtool.sources import open_source
from tests.formats.support import (
    any_chunk_size,
    first_values,
    notes_of,
    open_foreign,
    read_all,
)


def save(path, arrays):
    np.savez_compressed(path, **{name: rows for name, rows in arrays.items() if rows is not None})
    return path


def write_imitation(folder, **changes):
    """Episodes of 2, 1 and 3 steps. Step t of episode e observes [10 e + t, -1]."""
    arrays = {
        "obs": np.float32([[seen, -1] for seen in (0, 1, 2, 10, 11, 20, 21, 22, 23)]),
        "acts": np.arange(6),
        "rews": np.arange(1.0, 7),
        "indices": np.array([2, 3]),
        "terminal": np.array([True, False, True]),
        "infos": np.array([{}] * 6),
    }
    return save(folder / "demos.npz", arrays | changes)


def write_baselines(folder, **changes):
    arrays = {
        "obs": np.float32([[0], [1], [2], [10], [11]]),
        "actions": np.array([[0], [1], [0], [1], [1]]),
        "rewards": np.arange(1.0, 6),
        "episode_starts": np.array([True, False, False, True, False]),
        "episode_returns": np.array([6.0, 9.0]),
    }
    return save(folder / "expert.npz", arrays | changes)


@pytest.mark.parametrize(
    ("name", "figures", "mean_return", "kind"),
    [
        ("imitation/pendulum.npz", [11_200, 11_200, 56], -189.4005, "inferred_time_limit"),
        (
            "stable-baselines/expert_pendulum.npz",
            [20_000, 19_900, 100],
            -149.8728,
            "ends_not_recorded",
        ),
    ],
)
def test_published_files(datasets, name, figures, mean_return, kind):
    report = inspect_buffer(datasets / name)
    assert report["format"] == name.partition("/")[0]
    assert [report[name] for name in ("steps", "transitions", "episodes")] == figures
    assert report["return"]["mean"] == pytest.approx(mean_return, abs=5e-5)
    kinds = {problem["kind"] for problem in report["problems"]}
    assert kind in kinds
    assert "metadata_mismatch" not in kinds


@any_chunk_size
def test_imitation_has_one_more_observation_in_each_episode(tmp_path):
    data = open_foreign(write_imitation(tmp_path, log_probs=-np.arange(6.0)))
    steps = read_all(data)
    assert first_values(steps, "observation") == [0, 1, 10, 20, 21, 22]
    assert first_values(steps, "next", "observation") == [1, 2, 11, 21, 22, 23]
    assert first_values(steps, "next", "reward") == [1, 2, 3, 4, 5, 6]
    assert first_values(steps, "next", "terminated") == [0, 1, 0, 0, 0, 1]
    assert first_values(steps, "next", "truncated") == [0, 0, 1, 0, 0, 0]
    assert first_values(steps, "collector", "traj_ids") == [0, 0, 1, 2, 2, 2]
    assert first_values(steps, "log_probs") == [0, -1, -2, -3, -4, -5]
    assert "'infos'" in notes_of(data)["skipped_fields"]


def test_imitation_with_one_episode_and_no_rewards(tmp_path):
    changes = {"obs": np.arange(7.0), "rews": None, "indices": [], "terminal": [False]}
    steps = read_all(open_foreign(write_imitation(tmp_path, **changes)))
    assert ("next", "reward") not in steps
    assert first_values(steps, "next", "truncated") == [0, 0, 0, 0, 0, 1]


@any_chunk_size
def test_fortran_order_and_big_endian_members(tmp_path):
    seen = np.asfortranarray(np.arange(18).reshape(9, 2), ">f4")
    steps = read_all(open_foreign(write_imitation(tmp_path, obs=seen)))
    assert steps["observation",].dtype == np.float32
    assert steps["observation",].tolist() == seen[[0, 1, 3, 5, 6, 7]].tolist()


@any_chunk_size
def test_stable_baselines_flags_starts(tmp_path):
    data = open_foreign(write_baselines(tmp_path))
    steps = read_all(data)
    assert steps["action",].tolist() == [0, 1, 0, 1, 1]
    assert first_values(steps, "next", "observation") == [1, 2, 2, 11, 11]
    assert first_values(steps, "next", "missing") == [0, 0, 1, 0, 1]
    assert first_values(steps, "next", "truncated") == [0, 0, 1, 0, 1]
    assert not steps["next", "terminated"].any()
    assert first_values(steps, "collector", "traj_ids") == [0, 0, 0, 1, 1]
    assert set(notes_of(data)) == {"ends_not_recorded"}


def test_a_last_episode_without_a_return_is_unfinished(tmp_path):
    steps = read_all(open_foreign(write_baselines(tmp_path, episode_returns=[6.0])))
    assert first_values(steps, "next", "done") == [0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("returns", "words"), [([6, 8], "episode 1: 8 against 9"), ([6, 9, 1], "has 3 episodes")]
)
def test_returns_that_disagree_with_the_rewards(tmp_path, returns, words):
    data = open_foreign(write_baselines(tmp_path, episode_returns=returns))
    read_all(data)
    assert words in notes_of(data)["metadata_mismatch"]


@pytest.mark.parametrize(
    ("write", "changes", "words"),
    [
        (write_imitation, {"rews": np.ones(5)}, "'rews' .* has 5 rows, and 'acts' has 6"),
        (write_imitation, {"obs": np.ones(6)}, "'obs' .* has 6 rows, and needs 9"),
        (write_imitation, {"indices": [3, 2]}, "'indices' .* does not split"),
        (write_imitation, {"obs": np.array([{}] * 9)}, "'obs' .* not an array of numbers"),
        (write_baselines, {"obs": np.ones(4)}, "'obs' .* has 4 rows, and 'actions' has 5"),
        (write_baselines, {"episode_starts": [1, 0, 2, 0, 0]}, "is 2 at row 2"),
    ],
)
def test_bad_members_are_named(tmp_path, write, changes, words):
    with pytest.raises(InputError, match=words):
        read_all(open_foreign(write(tmp_path, **changes)))


@pytest.mark.parametrize(
    ("shape", "words"), [((9, limits.MOST_ROW_BYTES), "limit"), ((10**9, 2), "declares .* holds 0")]
)
def test_declared_sizes_are_checked_before_reading(tmp_path, shape, words):
    path = write_imitation(tmp_path, obs=None)
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    with zipfile.ZipFile(path, "a") as archive, archive.open("obs.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(InputError, match=words):
        read_all(open_foreign(path))


def test_a_cut_file_is_damaged(tmp_path):
    path = write_imitation(tmp_path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match="damaged"):
        open_foreign(path)


def test_other_npz_files_are_not_claimed(tmp_path):
    assert open_foreign(write_baselines(tmp_path, episode_returns=None, done=np.zeros(5))) is None
    assert open_foreign(write_imitation(tmp_path, indices=None)) is None
    assert open_foreign(tmp_path) is None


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
def test_each_row_is_an_episode(tmp_path, write):
    data = open_source(write(tmp_path, trajectories()))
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
    data = open_source(save_to_disk(tmp_path, table))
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
        read_all(open_source(save_to_disk(tmp_path, trajectories(**changes))))


def test_several_splits_and_damaged_files_are_refused(tmp_path):
    as_only_split(tmp_path, trajectories())
    test = save_to_disk(tmp_path / "test", trajectories())
    with pytest.raises(InputError, match="Name one, such as"):
        open_source(tmp_path)
    (test / "data-00001-of-00002.arrow").write_bytes(b"not Arrow")
    with pytest.raises(InputError, match="is damaged"):
        read_all(open_source(test))
