"""Data in the style of AntMaze: each step at the goal is rewarded and terminal, with no reset."""

import h5py
import numpy as np
import pytest

from rbtool.jobs.inspect_buffer import inspect_buffer
from rbtool.sources import open_source
from tests.formats.support import read_all, set_chunk_bytes

EPISODES, LENGTH = 20, 60


def walks(resets_at_goal=False):
    """Walks towards a goal, which they reach after about 40 steps. Also gives the successors."""
    random = np.random.default_rng(0)
    rows = []
    for _ in range(EPISODES):
        place = random.normal(0, 0.1, 2)
        for step in range(LENGTH):
            action = np.clip(4 - place, -1, 1) + random.normal(0, 0.3, 2)
            following = place + 0.1 * action
            at_goal = np.linalg.norm(following - 4) < 0.5
            rows.append((place, action, float(at_goal), at_goal, step == LENGTH - 1, following))
            place = following
            if at_goal and resets_at_goal:
                break
    *columns, successors = map(np.array, zip(*rows, strict=True))
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    return dict(zip(names, columns, strict=True)), successors


def write(folder, arrays, suffix=".hdf5"):
    path = folder / f"maze{suffix}"
    if suffix == ".hdf5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
        return path
    pytest.importorskip("pyarrow")
    header = "obs_0,obs_1,action_0,action_1,reward,terminated,truncated"
    np.savetxt(path, np.column_stack([*arrays.values()]), "%.17g", ",", header=header, comments="")
    return path


def test_the_rewarding_steps_are_terminal_as_in_d4rl(tmp_path):
    arrays, _ = walks()
    steps = read_all(open_source(write(tmp_path, arrays)))
    assert arrays["rewards"].sum() > 5 * EPISODES
    np.testing.assert_array_equal(steps["next", "terminated"][:, 0], arrays["rewards"] > 0)


@pytest.mark.parametrize("suffix", [".hdf5", ".csv"])
@pytest.mark.parametrize("chunk_bytes", [5000, 1 << 20])
def test_the_advised_repair_keeps_their_successors(tmp_path, monkeypatch, suffix, chunk_bytes):
    set_chunk_bytes(monkeypatch, chunk_bytes)
    arrays, successors = walks()
    path = write(tmp_path, arrays, suffix)
    advice = [one["message"] for one in inspect_buffer(path)["problems"]]
    assert any("`terminated: false`" in message for message in advice)

    steps = read_all(open_source(path, {"terminated": False}))
    assert not steps["next", "terminated"].any()
    known = ~steps["next", "missing"][:, 0]
    np.testing.assert_array_equal(known, ~arrays["timeouts"])
    np.testing.assert_allclose(steps["next", "observation"][known], successors[known], atol=1e-6)


@pytest.mark.parametrize("suffix", [".hdf5", ".csv"])
def test_a_reset_never_becomes_a_successor(tmp_path, suffix):
    arrays, _ = walks(resets_at_goal=True)
    steps = read_all(open_source(write(tmp_path, arrays, suffix), {"terminated": False}))
    ends = arrays["terminals"] | arrays["timeouts"]
    np.testing.assert_array_equal(steps["next", "missing"][:, 0], ends)
