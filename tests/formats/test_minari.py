import json
import sys

import h5py
import numpy as np
import pytest
from gymnasium import spaces

from rbtool import InputError
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.steps import ACTION, MISSING, NEXT_OBSERVATION, OBSERVATION, REWARD
from rbtool.formats.minari import write_minari
from rbtool.formats.minari_metadata import local_dataset
from rbtool.jobs.inspect_buffer import inspect_buffer
from rbtool.sources import open_source
from tests.formats.support import (
    any_chunk_size,
    assert_same_steps,
    first_values,
    make_export,
    make_steps,
    notes_of,
    open_foreign,
    read_all,
)

BOX = {"type": "Box", "dtype": "float32", "shape": [1], "low": [-np.inf], "high": [np.inf]}
ENTRIES = {
    "dataset_id": "test/small-v0",
    "minari_version": "0.4.3",
    "author": "Ada",
    "total_episodes": 2,
    "total_steps": 4,
    "observation_space": json.dumps(BOX),
    "action_space": json.dumps({"type": "Discrete", "dtype": "int64", "start": 0, "n": 2}),
}


def write_dataset(folder, episodes=2, changes=None, **entries):
    """Episodes of two steps. `changes` replaces arrays by their paths, and None removes one."""
    arrays = {}
    for episode in range(episodes):
        columns = {
            "observations": np.float32([[0], [1], [2]]) + 10 * episode,
            "actions": [0, 1],
            "rewards": [1.0, 2.0],
            "terminations": [False, episode == 0],
            "truncations": [False, episode != 0],
        }
        arrays |= {f"episode_{episode}/{name}": rows for name, rows in columns.items()}
    (folder / "data").mkdir(parents=True)
    with h5py.File(folder / "data" / "main_data.hdf5", "w") as file:
        for name, rows in (arrays | (changes or {})).items():
            if rows is not None:
                file[name] = rows
    (folder / "data" / "metadata.json").write_text(
        json.dumps(ENTRIES | {"data_format": "hdf5"} | entries)
    )
    return folder


def test_published_dataset(datasets):
    report = inspect_buffer(datasets / "minari" / "door-human-v2")
    names = ("format", "steps", "transitions", "episodes", "terminated", "truncated")
    assert [report[name] for name in names] == ["minari", 6729, 6729, 25, 0, 25]
    assert report["return"]["mean"] == pytest.approx(802.8132, abs=5e-5)
    assert report["env"]["kwargs"] == {"reward_type": "dense", "max_episode_steps": 200}
    assert report["reference_scores"] == pytest.approx([-45.807, 2940.578], abs=1e-3)
    assert report["provenance"][0]["author"] == ["Rodrigo de Lazcano"]
    assert any("limit of 200," in problem["message"] for problem in report["problems"])


@any_chunk_size
@pytest.mark.parametrize("path", ["", "data", "data/main_data.hdf5"])
def test_steps(tmp_path, path):
    steps = read_all(data := open_foreign(write_dataset(tmp_path) / path))
    assert first_values(steps, "observation") == [0, 1, 10, 11]
    assert first_values(steps, "next", "observation") == [1, 2, 11, 12]
    assert first_values(steps, "next", "terminated") == [0, 1, 0, 0]
    assert first_values(steps, "next", "truncated") == [0, 0, 0, 1]
    assert first_values(steps, "collector", "traj_ids") == [0, 0, 1, 1]
    assert (data.metadata.action_space.n, data.notes) == (2, [])


def test_short_episodes_share_a_chunk_in_the_order_of_their_numbers(tmp_path):
    (chunk,) = open_foreign(write_dataset(tmp_path, episodes=12)).chunks()
    assert first_values(chunk, "observation")[::2] == list(range(0, 120, 10))


@pytest.mark.parametrize("path", ["", "data/main_data.hdf5"])
def test_metadata_in_attributes(tmp_path, path):
    expected = read_all(open_foreign(write_dataset(tmp_path)))
    (tmp_path / "data" / "metadata.json").unlink()
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "a") as file:
        file.attrs.update(ENTRIES)
    assert_same_steps(read_all(data := open_foreign(tmp_path / path)), expected)
    assert data.metadata.observation_space.shape == (1,)
    assert (data.metadata.provenance[0]["author"], data.notes) == ("Ada", [])


def test_local_ids(tmp_path, monkeypatch):
    folder = write_dataset(tmp_path / "root" / "test" / "small-v0")
    write_dataset(tmp_path / "outside-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    assert local_dataset("test/small-v0") == folder
    assert inspect_buffer("test/small-v0")["steps"] == 4
    for name in ("test/small-v1", "../outside-v0", str(tmp_path / "outside-v0")):
        assert local_dataset(name) is None


def test_other_content_is_declined(tmp_path):
    (tmp_path / "metadata.json").write_text("not JSON")
    assert open_foreign(tmp_path) is None
    assert open_foreign(tmp_path / "metadata.json") is None


def test_infos_are_kept_where_every_episode_has_them(tmp_path):
    changes = {"episode_0/infos/early": np.ones(3), "episode_1/infos/late": np.ones(3)}
    for episode, dtype in enumerate([int, float]):
        infos = {
            "height": np.array([5, 6, 7.5], dtype),
            "cost": [8, 9],
            "ragged": np.ones((3, 1 + episode)),
            "remark": ["a", "b", "c"],
        }
        changes |= {f"episode_{episode}/infos/{name}": rows for name, rows in infos.items()}
    steps = read_all(data := open_foreign(write_dataset(tmp_path, changes=changes)))
    assert {key: rows.tolist() for key, rows in steps.items() if "info" in key} == {
        ("info", "height"): [5, 6, 5, 6],
        ("next", "info", "height"): [6, 7, 6, 7.5],
        ("next", "info", "cost"): [8, 9, 8, 9],
    }
    for name in ("early", "late", "ragged", "remark"):
        assert f"'infos/{name}'" in notes_of(data)["skipped_fields"]


def test_infos_that_the_first_episode_lacks_are_reported(tmp_path):
    read_all(data := open_foreign(write_dataset(tmp_path, 2, {"episode_1/infos/x": np.ones(3)})))
    assert "'infos/x' (not in every episode)" in notes_of(data)["skipped_fields"]


def test_whole_rewards_in_the_first_episode_do_not_round_the_rest(tmp_path):
    changes = {"episode_0/rewards": [[1], [2]], "episode_1/rewards": [0.1, 0.2]}
    steps = read_all(open_foreign(write_dataset(tmp_path, changes=changes)))
    assert first_values(steps, *REWARD) == [1, 2, 0.1, 0.2]


def test_rounding_to_the_first_episodes_dtype_is_reported(tmp_path):
    changes = {"episode_1/observations": np.full((3, 1), 0.1)}
    read_all(data := open_foreign(write_dataset(tmp_path, changes=changes)))
    assert "float64 in later ones" in notes_of(data)["narrowed_dtype"]


def test_shift_flags_leaves_the_ends_of_groups(tmp_path):
    changes = {"episode_0/terminations": [True, False], "episode_1/truncations": [False, False]}
    steps = read_all(open_source(write_dataset(tmp_path, changes=changes), {"shift_flags": 1}))
    assert first_values(steps, "next", "terminated") == [0, 1, 0, 0]
    assert first_values(steps, "next", "truncated") == [0, 0, 0, 1]
    assert first_values(steps, "collector", "traj_ids") == [0, 0, 1, 1]


def test_an_unflagged_end_is_truncated(tmp_path):
    folder = write_dataset(tmp_path, changes={"episode_0/terminations": [False, False]})
    assert first_values(read_all(data := open_foreign(folder)), "next", "done") == [0, 1, 0, 1]
    assert [(note.kind, note.rows) for note in data.notes] == [("inferred_episode_ends", [1])]


def test_declarations_that_disagree_are_reported(tmp_path):
    wide = json.dumps(BOX | {"shape": [3], "low": 0, "high": 1})
    spec = json.dumps({"id": "Some-v0", "max_episode_steps": 1})
    write_dataset(tmp_path, total_episodes=3, total_steps=9, observation_space=wide, env_spec=spec)
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "a") as file:
        file["episode_1"].attrs["total_steps"] = 5
    read_all(data := open_foreign(tmp_path))
    assert {(note.kind, note.severity) for note in data.notes} == {("metadata_mismatch", "warning")}
    assert {note.field: list(note.rows) for note in data.notes} == {
        "observation": [],
        "total_episodes": [],
        "total_steps": [],
        "episode_steps": [2],
        "max_episode_steps": [1, 3],
    }


@pytest.mark.parametrize(
    ("limit", "kwargs"),
    [(500, {}), (50, {"max_episode_steps": 50}), (None, {"max_episode_steps": -1})],
)
def test_an_env_spec_becomes_a_recipe_and_imports_nothing(tmp_path, limit, kwargs):
    spec = {
        "id": "CartPole-v1",
        "entry_point": "tabnanny:check",
        "max_episode_steps": limit,
        "kwargs": {"render_mode": "human"},
        "additional_wrappers": [
            {"entry_point": "gymnasium.wrappers.transform_action:ClipAction", "kwargs": {}},
            {"entry_point": "tabnanny:Own", "kwargs": {"size": 2}},
        ],
    }
    write_dataset(tmp_path, env_spec=json.dumps(spec), observation_space=None, action_space=None)
    read_all(data := open_foreign(tmp_path))
    wrappers = [
        {"_target_": "gymnasium.wrappers.ClipAction"},
        {"_target_": "tabnanny:Own", "size": 2},
    ]
    assert data.metadata.env == EnvRecipe("CartPole-v1", kwargs, wrappers)
    assert "tabnanny" not in sys.modules


def test_a_malformed_entry_is_skipped(tmp_path):
    read_all(data := open_foreign(write_dataset(tmp_path, action_space='{"type": "Box"}')))
    assert data.metadata.action_space is None
    assert "'action_space' was skipped: it lacks 'shape'" in notes_of(data)["skipped_metadata"]


def nested(depth):
    return BOX if depth == 0 else {"type": "Tuple", "subspaces": [nested(depth - 1)]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"changes": {"episode_1/observations": np.ones((2, 1))}}, "2 observations for 2 actions"),
        ({"changes": {"episode_1/actions": [0]}}, "has 1 row, and 'episode_1/rewards' has 2"),
        ({"changes": {"episode_1/actions": [0, 0.5]}}, "'action' is float64, not int64"),
        ({"changes": {"episode_1/truncations": None}}, "'episode_1' in .* no 'truncations'"),
        ({"changes": {"episode_2": h5py.ExternalLink("other.h5", "/")}}, "is a link"),
        ({"data_format": "zarr"}, "data_format 'zarr'"),
        ({"observation_space": json.dumps(nested(20))}, "more than 16 deep"),
        ({"observation_space": "[" * 100_000}, "nests too deep"),
        ({"observation_space": json.dumps(BOX | {"shape": [10**6] * 2})}, "256 MiB"),
    ],
)
def test_bad_datasets_name_the_cause(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read_all(open_foreign(write_dataset(tmp_path, **options)))


def test_damaged_missing_and_linked_files(tmp_path):
    data = write_dataset(tmp_path / "set") / "data"
    (data / "main_data.hdf5").rename(tmp_path / "outside")
    with pytest.raises(InputError, match=r"main_data\.hdf5 is missing"):
        open_foreign(data)
    (data / "main_data.hdf5").symlink_to(tmp_path / "outside")
    with pytest.raises(InputError, match="a link that leads outside"):
        open_foreign(data)
    (data / "metadata.json").write_text("{")
    with pytest.raises(InputError, match="not Minari's JSON"):
        open_foreign(data)


def write_tables(folder, suffix, **changes):
    """The steps of `write_dataset`, with each row in a batch of its own."""
    pa = pytest.importorskip("pyarrow")
    pq = pytest.importorskip("pyarrow.parquet")
    for episode in range(2):
        observations = np.float32([0, 1, 2]) + 10 * episode
        columns = {
            "observations": pa.FixedSizeListArray.from_arrays(observations, 1),
            "actions": [0, 1, None],
            "rewards": [1.0, 2.0, 0.0],
            "terminations": [False, episode == 0, False],
            "truncations": [False, episode != 0, False],
            "infos": [{"gappy": None}, {"gappy": 1}, {"gappy": 2}],
        }
        table, path = pa.table(columns | changes), folder / str(episode) / f"part-0.{suffix}"
        path.parent.mkdir(parents=True)
        if suffix == "parquet":
            pq.write_table(table, path, row_group_size=1)
        else:
            with pa.ipc.new_file(path, table.schema) as file:
                file.write_table(table, max_chunksize=1)
    (folder / "metadata.json").write_text(json.dumps(ENTRIES | {"data_format": suffix}))
    return folder


@any_chunk_size
@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_tables_of_many_batches_lose_only_their_padding(tmp_path, suffix):
    expected = read_all(open_foreign(write_dataset(tmp_path / "hdf5")))
    assert_same_steps(
        read_all(data := open_foreign(write_tables(tmp_path / "t", suffix))), expected
    )
    assert "'infos/gappy'" in notes_of(data)["skipped_fields"]


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_bad_tables_name_the_cause(tmp_path, suffix):
    with pytest.raises(InputError, match=r"'rewards' in .* has empty cells"):
        read_all(open_foreign(write_tables(tmp_path, suffix, rewards=[None, 1.0, 0.0])))
    (tmp_path / "0" / f"part-0.{suffix}").write_bytes(b"cut short")
    with pytest.raises(InputError, match=f"part-0.{suffix} is damaged"):
        read_all(open_foreign(tmp_path))


def test_tables_name_their_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (tmp_path / "metadata.json").write_text(json.dumps(ENTRIES | {"data_format": "arrow"}))
    with pytest.raises(InputError, match="tables extra"):
        read_all(open_foreign(tmp_path))


SPACES = {
    "observation_space": spaces.Box(-np.inf, np.inf, (2,)),
    "action_space": spaces.Box(0, 1, (1,)),
}


def written(tmp_path, steps, name="test-v0", **metadata):
    losses = write_minari(make_export(steps, Metadata(**SPACES | metadata), name), tmp_path / "out")
    return open_foreign(tmp_path / "out"), " ".join(losses)


@any_chunk_size
def test_steps_and_metadata_read_back(tmp_path):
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
def test_lost_successors_stay_flagged(tmp_path):
    steps = make_steps()
    steps[MISSING] = np.array([[1], [0], [0], [0], [1]], bool)
    steps[NEXT_OBSERVATION][[0, 4]] = steps[OBSERVATION][[0, 4]]
    data, losses = written(tmp_path, steps)
    assert_same_steps(read_all(data), steps)
    assert losses.startswith("No successor is known for 2 steps")
    assert "differ" not in losses


@any_chunk_size
def test_what_minari_cannot_hold_is_said(tmp_path):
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
