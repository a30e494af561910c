"""What a file cannot do: lead outside its dataset, have other files deleted, or run code."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import yaml

import rbtool
from rbtool import InputError, LazyTensorStorage, ReplayBuffer, ReplayBufferEnsemble
from rbtool.buffers.trees import object_array, steps_to_tensordict
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.data.metadata import Metadata
from scripts.fuzzing import forgeries
from scripts.fuzzing.samples import make_metadata, make_steps
from tests.fuzzing.test_refusals import forge, forge_tensor_file
from tests.helpers import QUICK_TRAINING

OUTSIDE = "a link that leads outside"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def link_outside(path):
    """Move it out of its folder, and leave a link to it."""
    outside = Path("outside").absolute()
    outside.mkdir(exist_ok=True)
    path.symlink_to(path.rename(outside / path.name))


@pytest.fixture
def buffer(cli):
    """It is saved as d."""
    buffer = ReplayBuffer(storage=LazyTensorStorage())
    buffer.extend(steps_to_tensordict(make_steps(0, 12)))
    buffer.metadata = make_metadata()
    buffer.dumps("d")
    return buffer


@pytest.fixture
def run(cli, buffer, monkeypatch):
    monkeypatch.setattr("rbtool.training.run.draw_curves", lambda *_: None)
    cli.ok(f"train data=d out=r {QUICK_TRAINING}")


# Paths and links


@pytest.mark.parametrize("name", ["../e/g1-c0.npy", "{here}/e/g1-c0.npy", "g1-c0.npy/../g1-c0.npy"])
def test_a_manifest_names_no_file_outside(cli, buffer, name):
    buffer.dumps("e")
    forge(Path("d"), "columns.0.data.file", name.format(here=Path.cwd()))
    assert "not the name of a column file" in cli.refused("inspect-buffer d")


@pytest.mark.parametrize("name", ["manifest.json", "g1-c0.npy"])
def test_a_link_among_a_saves_files_is_neither_read_nor_written_through(cli, buffer, name):
    link_outside(Path("d", name))
    before = contents("outside")
    assert OUTSIDE in cli.refused("inspect-buffer d")
    buffer.extend(buffer[:2])
    buffer.dumps("d")
    assert (len(ReplayBuffer.load("d")), contents("outside")) == (14, before)


def test_tidying_after_a_failed_save_writes_through_no_link(buffer):
    Path("marker").write_text("mine" * 1000)
    Path("d/g1-c0.npy").unlink()
    Path("d/g1-c0.npy").symlink_to("../marker")
    with FolderWriter(Path("d")) as writer, pytest.raises(InputError, match="allow_pickle"):
        writer.commit([{("x",): object_array([{1}])}], metadata=Metadata())
    assert Path("marker").read_text() == "mine" * 1000


@pytest.mark.parametrize("name", [".rbtool.lock", "manifest.json.partial", "g2-c0.npy"])
def test_a_link_where_a_save_will_write_is_not_written_through(cli, buffer, name):
    Path("marker").write_text("mine")
    Path("d", name).symlink_to("../marker")
    assert cli.run("collect collector.total_frames=5 out=d overwrite=true").code in (0, 2)
    assert Path("marker").read_text() == "mine"


def test_the_folder_that_is_named_may_be_a_link(buffer):
    Path("link").symlink_to("d")
    assert len(ReplayBuffer.load("link")) == 12


def test_a_pipe_among_a_saves_files_is_not_waited_for(cli, buffer):
    Path("d/g1-c0.npy").unlink()
    os.mkfifo("d/g1-c0.npy")
    assert "g1-c0.npy is missing" in cli.refused("inspect-buffer d")


@pytest.mark.parametrize("linked", ["members-*", "members-*/0"])
def test_an_ensemble_has_no_member_outside(buffer, linked):
    (ensemble := ReplayBufferEnsemble(buffer)).dumps("e")
    link_outside(next(Path("e").glob(linked)))
    before = contents("outside")
    with pytest.raises(InputError, match=OUTSIDE):
        ReplayBufferEnsemble.load("e")
    ensemble.dumps("e")
    assert contents("outside") == before
    forge(Path("e"), "buffer.members.folder", "../outside")
    with pytest.raises(InputError, match="names no folder of members"):
        ReplayBufferEnsemble.load("e")


@pytest.mark.parametrize("linked", ["storage", "storage/next", "storage/action.memmap"])
def test_a_torchrl_dump_has_no_tensor_outside(cli, buffer, linked):
    cli.ok("convert d t --to torchrl")
    link_outside(Path("t", linked))
    assert OUTSIDE in cli.refused("inspect-buffer t")


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
@pytest.mark.parametrize(
    ("to", "file", "name"),
    [
        ("d4rl", "x-v0", "rewards"),
        ("d3rlpy", "x-v0", "rewards_1"),
        ("minari", "x-v0/data/main_data.hdf5", "episode_1/rewards"),
    ],
)
def test_no_hdf5_reader_takes_rows_from_another_file(cli, buffer, kind, to, file, name):
    cli.ok(f"convert d x-v0 --to {to}")
    other = str(Path(shutil.copy(file, "other.h5")).absolute())
    with h5py.File(file, "r+") as content:
        shape, dtype = content[name].shape, content[name].dtype
        del content[name]
        if kind == "link":
            content[name] = h5py.ExternalLink(other, name)
        elif kind == "storage":
            content.create_dataset(name, shape, dtype, external=[(other, 0, 1000)])
        else:
            layout = h5py.VirtualLayout(shape, dtype)
            layout[:] = h5py.VirtualSource(other, name, shape)
            content.create_virtual_dataset(name, layout)
    assert "is a link, or has its data in other files" in cli.refused("inspect-buffer x-v0")


# Overwriting


@pytest.mark.slow
def test_overwriting_a_buffer_or_a_run_leaves_other_files(cli, run):
    marked = ["d/notes.txt", "d/mine/g1-c0.npy", "r/notes.txt", "r/replay/a", "r/tensorboard/a"]
    for path in map(Path, marked):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    cli.ok(f"train data=d out=r {QUICK_TRAINING} overwrite=true")
    cli.ok("collect collector.total_frames=5 out=d overwrite=true")
    cli.ok("collect collector.total_frames=7 out=e")
    cli.ok("convert e d --overwrite")
    assert len(ReplayBuffer.load("d")) == 7
    assert [Path(path).read_text() for path in marked] == ["mine"] * len(marked)


def test_saving_an_ensemble_again_leaves_other_files(buffer):
    (ensemble := ReplayBufferEnsemble(buffer)).dumps("e")
    (marker := next(Path("e").glob("members-*/0")) / "notes.txt").write_text("mine")
    ensemble.dumps("e")
    assert list(marker.parent.iterdir()) == [marker]


@pytest.mark.parametrize("name", ["new.partial", "replay", "tensorboard"])
@pytest.mark.slow
def test_overwriting_a_run_reaches_no_other_through_a_link(cli, run, name):
    before = contents(shutil.copytree("r", "other"))
    Path("r", name).symlink_to("../other")
    assert OUTSIDE in cli.refused(f"train data=d out=r {QUICK_TRAINING} overwrite=true")
    assert contents("other") == before


def test_converting_clears_no_folder_through_a_link(cli, buffer):
    Path("mine/kept").mkdir(parents=True)
    Path(".e.rbtool.partial").symlink_to("mine")
    assert "is a link" in cli.refused("convert d e")
    assert Path("mine/kept").is_dir()


# Code


class Marking:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


@pytest.fixture
def marking_module(cli):
    """Importing `marking` leaves a marker, and no test may do that."""
    Path("marking.py").write_text("open('marker', 'w').close()\nclass Part: ...\n")
    sys.path.append(str(Path.cwd()))
    yield
    sys.modules.pop("marking", None)
    assert not Path("marker").exists()


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_pickled_cell_runs_only_with_allow_pickle(cli, is_declared):
    buffer = ReplayBuffer(storage=LazyTensorStorage())
    buffer.extend(steps_to_tensordict(make_steps(0, 1) | {("x",): object_array(["text"])}))
    buffer.dumps("d")
    cell = np.frombuffer(b"\xfe" + pickle.dumps(Marking()), np.uint8)
    forgeries.write_array(Path("d"), "g1-c8.npy", cell)
    forgeries.write_array(Path("d"), "g1-c8-ends.npy", np.array([len(cell)]))
    forge(Path("d"), "columns.8.pickled", is_declared)
    assert cli.run("inspect-buffer d --strict").code == (0 if is_declared else 2)
    assert cli.run("convert d e").code == 2
    with pytest.raises(InputError, match="allow_pickle" if is_declared else "damaged"):
        ReplayBuffer.load("d")[:]
    assert not Path("marker").exists()
    if is_declared:
        ReplayBuffer.load("d", allow_pickle=True)[:]
        assert Path("marker").exists()


def test_a_torch_pickle_is_taken_for_no_policy_or_data(cli):
    torch.save(Marking(), "policy.safetensors")
    Path("data.pkl").write_bytes(pickle.dumps(Marking()))
    assert "not an rbtool policy" in cli.refused("evaluate policy.safetensors")
    cli.refused("inspect-buffer policy.safetensors")
    cli.refused("inspect-buffer data.pkl")
    assert not Path("marker").exists()


@pytest.mark.parametrize("option", ["address", "remote_configs", "transform", "prefetch"])
def test_a_save_sets_no_option_of_the_machine(buffer, option):
    forge(Path("d"), f"buffer.options.{option}", 1)
    with pytest.raises(InputError, match=f"sets the option '{option}'"):
        ReplayBuffer.load("d")


def test_a_save_picks_no_scratch_folder(cli):
    buffer = ReplayBuffer(storage=rbtool.LazyMemmapStorage(4))
    buffer.extend(torch.arange(2))
    buffer.dumps("d")
    forge(Path("d"), "buffer.parts.storage.options.scratch_dir", "marker")
    ReplayBuffer.load("d").extend(torch.arange(2))
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    "env", [{"id": "marking:Env-v0"}, {"wrappers": [{"_target_": "marking.Part"}]}]
)
@pytest.mark.slow
def test_an_environment_in_a_policy_or_a_checkpoint_is_not_imported(cli, run, marking_module, env):
    env = {"id": "CartPole-v1", "kwargs": {}} | env
    forge_tensor_file(Path("r/policy-final.safetensors"), "metadata.env", env)
    forge_tensor_file(Path("r/checkpoint.safetensors"), "problem.env", env)
    assert "never imported" in cli.refused("evaluate r")
    assert "never imported" in cli.run("collect env=auto policy=checkpoint policy.path=r out=e").err
    assert "never imported" in cli.ok(f"train init_from=r out=new {QUICK_TRAINING}").err


@pytest.mark.slow
def test_an_earlier_runs_config_has_nothing_imported(cli, run, marking_module):
    file = Path("r/config.yaml")
    config = yaml.safe_load(file.read_text())
    resolved_later = "${oc.create:{_target_:marking.Part}}"
    for transform in (
        {"_target_": "marking.Part"},
        {"_target_": "rbtool.transforms.Compose", "_args_": [resolved_later]},
    ):
        config["buffer"]["transforms"] = [transform]
        file.write_text(yaml.safe_dump(config))
        assert "never imported" in cli.refused("train init_from=r out=new")


@pytest.mark.parametrize(
    "line",
    ["reward: !!python/name:marking.Part", "reward: __import__('marking')", "encoding: marking"],
)
def test_a_schema_has_nothing_imported(cli, marking_module, line):
    Path("log.csv").write_text("obs,action\n1,0\n2,1\n")
    Path("schema.yaml").write_text(line)
    assert "Error: " in cli.refused("inspect-buffer log.csv --schema schema.yaml")
