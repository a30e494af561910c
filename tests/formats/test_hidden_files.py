"""macOS puts a `._*` file beside everything that it copies to a foreign disk or an archive."""

import pytest

from rbtool.formats.detection import open_dataset
from rbtool.formats.minari.writing import write_minari
from rbtool.formats.torchrl.writing import write_torchrl
from tests.formats import test_imitation_folders as imitation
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
def test_they_change_nothing(tmp_path, name):
    WRITERS[name](tmp_path)
    clean = open_dataset(tmp_path)
    expected = read_all(clean)
    for path in list(tmp_path.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X".ljust(99, b"\0"))
    data = open_dataset(tmp_path)
    assert_same_steps(read_all(data), expected)
    assert notes_of(data) == notes_of(clean)
