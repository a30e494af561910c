"""What holds for every format in the catalog."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from rbtool.data.steps import ACTION, OBSERVATION, concatenate
from rbtool.formats.catalog import FORMATS, Format
from rbtool.formats.memory import from_columns
from rbtool.formats.minari import write_minari
from rbtool.formats.torchrl import write_torchrl
from rbtool.sources import open_source
from tests.analysis.support import save
from tests.formats import test_imitation as imitation
from tests.formats import test_rllib as rllib
from tests.formats.support import assert_same_steps, make_export, make_steps, notes_of, read_all
from tests.formats.test_lerobot import write_lerobot

WRITERS = {
    "lerobot v3": write_lerobot,
    "lerobot v2": lambda folder: write_lerobot(folder, "v2.1"),
    "imitation": lambda folder: imitation.save_to_disk(folder, imitation.trajectories()),
    "imitation download": lambda folder: imitation.as_download(folder, imitation.trajectories()),
    "rllib": lambda folder: rllib.write_lines(folder / "output.json", [rllib.batch()]),
    "minari": lambda folder: write_minari(make_export(make_steps()), folder),
    "torchrl": lambda folder: folder.rmdir() or write_torchrl(make_export(make_steps()), folder),
    "log": lambda folder: (folder / "log.csv").write_text("obs,action,reward\n1,0,1\n2,1,0\n"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_hidden_files_change_nothing(tmp_path, name):
    """macOS puts a `._*` file beside everything that it copies to a foreign disk or an archive."""
    WRITERS[name](tmp_path)
    clean = open_source(tmp_path)
    expected = read_all(clean)
    for path in list(tmp_path.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X".ljust(99, b"\0"))
    data = open_source(tmp_path)
    assert_same_steps(read_all(data), expected)
    assert notes_of(data) == notes_of(clean)


def test_a_new_format_needs_only_its_module_and_its_entry(cli, monkeypatch):
    def open_rig(files):
        if not (files.path.is_file() and files.path.read_bytes().startswith(b"RIG")):
            return None
        rows = np.fromfile(files.path, np.float32, offset=3).reshape(-1, 3)
        return from_columns({OBSERVATION: rows[:, :2], ACTION: rows[:, 2:]})

    def write_rig(export, path):
        steps = concatenate(list(export.data.chunks()))
        path.write_bytes(b"RIG" + np.hstack([steps[OBSERVATION], steps[ACTION]]).tobytes())
        return ["A rig has no rewards."]

    module = SimpleNamespace(open_rig=open_rig, write_rig=write_rig, __spec__=None)
    monkeypatch.setitem(sys.modules, "rbtool.formats.rig", module)
    monkeypatch.setitem(FORMATS, "rig", Format("rig:open_rig", "rig:write_rig", suffixes=(".rig",)))
    save("d", make_steps())
    assert cli.json("convert d by-name --to rig")["target"]["lost"] == ["A rig has no rewards."]
    assert cli.json("convert d by-suffix.rig")["target"]["format"] == "rig"
    assert cli.json("inspect-buffer by-name")["steps"] == 5
