import h5py
import numpy as np
import pytest

from rbtool import InputError
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.steps import ACTION, DONE, MISSING, NEXT_OBSERVATION, OBSERVATION, REWARD
from rbtool.data.values import BFLOAT16
from rbtool.formats.d4rl import write_d4rl
from rbtool.jobs.convert import convert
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
from tests.helpers import write_hdf5

SUCCESSORS = np.float32([[1], [2], [11], [12], [21], [22]])


def opened(tmp_path, **changes):
    """Three episodes of two steps: terminated, timed out and unfinished."""
    arrays = {
        "observations": np.float32([[0], [1], [10], [11], [20], [21]]),
        "actions": np.full((6, 2), 0.5, np.float32),
        "rewards": np.arange(1, 7, dtype=np.float32),
        "terminals": np.array([0, 1, 0, 0, 0, 0], bool),
        "timeouts": np.array([0, 0, 0, 1, 0, 0], bool),
    }
    return open_foreign(write_hdf5(tmp_path / "a.bin", **arrays | changes))


def test_published_file(datasets):
    report = inspect_buffer(datasets / "d4rl" / "maze2d-umaze-v1-sparse.hdf5")
    names = ("format", "steps", "transitions", "episodes", "terminated", "unfinished_episodes")
    assert [report[name] for name in names] == ["d4rl", 10_000, 9999, 136, 136, 1]
    assert report["return"]["mean"] == pytest.approx(5.9926, abs=5e-5)
    assert report["fields"]["info.goal"]["shape"] == [2]


def test_the_published_file_gains_no_warning_by_being_written_again(datasets, tmp_path):
    path = datasets / "d4rl" / "maze2d-umaze-v1-sparse.hdf5"
    steps = read_all(data := open_foreign(path))
    assert set(notes_of(data)) == {"no_timeouts"}
    convert(path, tmp_path / "a.h5", to="d4rl")
    assert read_all(open_foreign(tmp_path / "a.h5"))[MISSING].tolist() == steps[MISSING].tolist()
    kinds = [problem["kind"] for problem in inspect_buffer(tmp_path / "a.h5")["problems"]]
    assert "reset_as_successor" not in kinds


def test_resets_stored_as_successors_are_reported_once(tmp_path):
    time = np.arange(301)
    observations = np.float32(time % 50 + time // 50 / 10)[:, None]
    arrays = {"observations": observations[:-1], "next_observations": observations[1:]}
    arrays |= {"actions": np.zeros((300, 1)), "rewards": np.ones(300)}
    arrays |= {"terminals": np.zeros(300, bool), "timeouts": time[:-1] % 50 == 49}
    report = inspect_buffer(write_hdf5(tmp_path / "a.h5", **arrays))
    assert [problem["kind"] for problem in report["problems"]].count("reset_as_successor") == 1


@any_chunk_size
def test_without_next_observations_each_episode_loses_its_last(tmp_path):
    steps = read_all(data := opened(tmp_path))
    assert first_values(steps, "next", "observation") == [1, 1, 11, 11, 21, 21]
    assert first_values(steps, "next", "missing") == [0, 1, 0, 1, 0, 1]
    assert first_values(steps, "next", "terminated") == [0, 1, 0, 0, 0, 0]
    assert first_values(steps, "next", "truncated") == [0, 0, 0, 1, 0, 0]
    assert first_values(steps, "collector", "traj_ids") == [0, 0, 1, 1, 2, 2]
    assert not data.notes


def test_columns_of_floats_with_both_flags_set(tmp_path):
    flags = np.float32([[0], [1], [0], [0], [0], [1]])
    changes = {"terminals": flags, "timeouts": flags, "rewards": np.ones((6, 1), int)}
    steps = read_all(opened(tmp_path, next_observations=SUCCESSORS, **changes))
    assert MISSING not in steps
    assert steps[NEXT_OBSERVATION].tolist() == SUCCESSORS.tolist()
    np.testing.assert_array_equal(steps[REWARD], np.ones((6, 1)), strict=True)
    for name in ("terminated", "truncated", "done"):
        np.testing.assert_array_equal(steps["next", name], flags.astype(bool), strict=True)


@any_chunk_size
def test_qlearning_datasets_output_is_split_at_its_breaks(tmp_path):
    successors = np.float32([[1], [10], [11], [12], [21], [22]])
    steps = read_all(data := opened(tmp_path, next_observations=successors, timeouts=None))
    assert first_values(steps, "collector", "traj_ids") == [0, 0, 1, 1, 2, 2]
    assert first_values(steps, "next", "truncated") == [0, 0, 0, 1, 0, 0]
    assert first_values(steps, "next", "done") == [0, 1, 0, 1, 0, 0]
    rows = {note.kind: note.rows for note in data.notes}
    assert rows == {"inferred_episode_ends": [3]}


def test_shuffled_transitions_are_not_split_at_every_row(tmp_path):
    steps = read_all(data := opened(tmp_path, next_observations=-SUCCESSORS, timeouts=None))
    assert first_values(steps, "collector", "traj_ids") == [0, 0, 1, 1, 1, 1]
    assert set(notes_of(data)) == {"no_timeouts"}


def test_infos_as_an_array(tmp_path):
    assert first_values(read_all(opened(tmp_path, infos=np.arange(6))), "info") == [*range(6)]


def test_infos_and_metadata(tmp_path):
    extras = {
        "infos/qpos": np.ones((6, 2)),
        "infos/short": np.ones(5),
        "costs": np.arange(6),
        "metadata/algorithm": np.bytes_("SAC"),
        "metadata/iteration": 7,
        "metadata/policy/bias": np.ones(6),
    }
    steps = read_all(data := opened(tmp_path, **extras))
    assert {key for key in steps if key[0] in ("info", "costs", "metadata")} == {
        ("info", "qpos"),
        ("costs",),
    }
    assert data.metadata.provenance == [{"format": "d4rl", "algorithm": "SAC", "iteration": 7}]
    skipped = notes_of(data)["skipped_fields"]
    assert "'infos/short' (length 5 for 6 steps)" in skipped
    assert "metadata/policy/bias" in skipped


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.ones(5)}, "'rewards' in .* has 5 rows, and 'observations' has 6"),
        ({"actions": None}, "no 'actions'"),
        ({"terminals": None}, "no 'terminals'"),
        ({"rewards": np.ones((6, 2))}, "not one value per step"),
        ({"timeouts": np.float32([0, 0, np.nan, 0, 0, 0])}, "NaN at row 2"),
        ({"next_observations": np.ones((6, 3))}, "differ from its observations"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_all(opened(tmp_path, **changes))


def test_other_content_is_declined(tmp_path):
    assert open_foreign(write_hdf5(tmp_path / "a.h5", weights=[1])) is None
    assert open_foreign(tmp_path) is None


def written(tmp_path, steps, metadata=None):
    losses = write_d4rl(make_export(steps, metadata), tmp_path / "out")
    return read_all(open_foreign(tmp_path / "out")), " ".join(losses)


@any_chunk_size
def test_written_steps_read_back(tmp_path):
    steps = make_steps((3, 4, 2), ("terminated", "truncated", "unfinished"))
    steps["info", "qpos"] = np.arange(18).reshape(9, 2)
    found, losses = written(tmp_path, steps)
    assert_same_steps(found, steps)
    assert not losses
    with h5py.File(tmp_path / "out") as file:
        assert [file[name].shape for name in ("rewards", "terminals", "timeouts")] == [(9,)] * 3


@any_chunk_size
def test_what_was_filled_in_is_said(tmp_path):
    steps = make_steps((2, 2), ("unfinished", "truncated"))
    del steps[REWARD], steps[NEXT_OBSERVATION]
    steps["remark",] = np.array(list("abcd"), object)
    metadata = Metadata(env=EnvRecipe("Some-v0"), action_names=["push"])
    found, losses = written(tmp_path, steps, metadata)
    assert first_values(found, *NEXT_OBSERVATION) == [1, 1, 11, 11]
    assert first_values(found, *MISSING) == first_values(found, *DONE) == [0, 1, 0, 1]
    for words in ("no rewards", "1 unfinished", "No successor is known for 2 steps", "'remark'"):
        assert words in losses
    assert "environment, column names" in losses


def test_nested_observations_are_joined(tmp_path):
    steps = make_steps()
    for root in (OBSERVATION, NEXT_OBSERVATION):
        steps[*root, "b"], steps[*root, "a"] = steps.pop(root), np.arange(5)
    found, losses = written(tmp_path, steps)
    assert found[OBSERVATION][4].tolist() == [11, -1, 4]
    assert "'observation.b', 'observation.a'" in losses


def test_bfloat16_is_widened(tmp_path):
    steps = make_steps()
    steps["info", "x"] = np.full(5, 0x3FC0, np.uint16).view(BFLOAT16)
    found, losses = written(tmp_path, steps)
    assert (found["info", "x"].tolist(), "bfloat16" in losses) == ([1.5] * 5, True)


def test_text_actions_are_refused(tmp_path):
    with pytest.raises(InputError, match="'action' is not an array of numbers"):
        written(tmp_path, make_steps() | {ACTION: np.array(list("abcde"), object)})


@any_chunk_size
@pytest.mark.parametrize("shift", [-1, 1])
def test_shift_flags_leaves_the_ends_found_at_breaks(tmp_path, shift):
    time = np.arange(200)
    observations = np.float32(time % 10 + time // 10 / 100)[:, None]
    terminals = (time % 10 == 9) & (time > 50) & (time < 190)  # The first five timed out.
    arrays = {"observations": observations, "next_observations": observations + 1}
    arrays["next_observations"][:-1][time[1:] % 10 != 0] = observations[1:][time[1:] % 10 != 0]
    arrays |= {"actions": observations, "rewards": np.ones(200)}
    true = write_hdf5(tmp_path / "true.h5", **arrays, terminals=terminals)
    path = write_hdf5(tmp_path / "a.h5", **arrays, terminals=np.roll(terminals, -shift))
    problems = {one["kind"]: one["message"] for one in inspect_buffer(path)["problems"]}
    assert f"`shift_flags: {shift}`" in problems["misplaced_end_flags"]
    data = open_source(path, {"shift_flags": shift})
    assert_same_steps(read_all(data), read_all(open_foreign(true)))
    assert "5 episodes" in notes_of(data)["inferred_episode_ends"]
