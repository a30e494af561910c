import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from rbtool.data.steps import (
    ACTION,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    is_under,
    take_rows,
)
from rbtool.formats.d3rlpy import write_d3rlpy
from rbtool.sources import open_source
from tests.formats.support import make_export, make_steps, read_all

PYTHON = os.environ.get("RBTOOL_D3RLPY_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.interchange,
    pytest.mark.skipif(not PYTHON, reason="RBTOOL_D3RLPY_PYTHON is not set"),
]
any_kind = pytest.mark.parametrize("kind", ["continuous", "discrete", "tuple"])


@pytest.fixture(scope="module")
def their_transitions():
    """Asks one d3rlpy process for the transitions of each file, since it takes seconds to start."""
    command = [PYTHON, "-I", Path(__file__).with_name("d3rlpy_files.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def ask(path, kind=None):
            output = path.with_suffix(".npz")
            print(json.dumps([str(path), str(output), kind]), file=peer.stdin, flush=True)
            assert "done\n" in peer.stdout, "d3rlpy's process failed."
            with np.load(output) as arrays:
                return dict(arrays)

        yield ask


def assert_same_transitions(steps, theirs):
    def flat(root):
        parts = [rows for key, rows in steps.items() if is_under(key, root)]
        return np.concatenate([rows.reshape(len(rows), -1) for rows in parts], axis=1)

    if MISSING in steps:
        steps = take_rows(steps, (steps[TERMINATED] | ~steps[MISSING])[:, 0])
    expected = {
        "observation": flat(OBSERVATION),
        "action": flat(ACTION),
        "reward": steps[REWARD],
        "terminal": steps[TERMINATED],
        "next_observation": np.where(steps[TERMINATED], 0, flat(NEXT_OBSERVATION)),
    }
    for name, rows in expected.items():
        np.testing.assert_array_equal(theirs[name], rows, err_msg=name)
    assert theirs["action_space"] == ("DISCRETE" if steps[ACTION].ndim == 1 else "CONTINUOUS")


@any_kind
def test_we_read_what_d3rlpy_writes(their_transitions, tmp_path, kind):
    theirs = their_transitions(tmp_path / "a.h5", kind)
    assert_same_transitions(read_all(open_source(tmp_path / "a.h5")), theirs)


@any_kind
def test_d3rlpy_trains_on_every_step_that_we_write(their_transitions, tmp_path, kind):
    steps = make_steps((4, 1, 3), ("terminated", "truncated", "unfinished"))
    if kind == "discrete":
        steps[ACTION] = np.arange(8) % 3
    if kind == "tuple":
        for root in (OBSERVATION, NEXT_OBSERVATION):
            rows = steps.pop(root)
            steps[*root, "0"], steps[*root, "1"] = rows, rows[:, :1].astype(np.uint8)
    write_d3rlpy(make_export(steps), tmp_path / "a.h5")
    assert_same_transitions(steps, their_transitions(tmp_path / "a.h5"))


def test_a_published_file_keeps_its_transitions(their_transitions, datasets, tmp_path):
    steps = read_all(open_source(datasets / "d3rlpy" / "cartpole_v1.1.0.h5"))
    write_d3rlpy(make_export(steps), tmp_path / "a.h5")
    theirs = their_transitions(tmp_path / "a.h5")
    assert len(theirs["reward"]) == 99_732
    assert_same_transitions(steps, theirs)
