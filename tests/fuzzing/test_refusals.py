"""Files that have valid checksums and unsound content: one of each kind that fuzzing found."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rbtool
from rbtool import InputError, LazyTensorStorage, ReplayBuffer, ReplayBufferEnsemble
from rbtool.buffers.trees import object_array, steps_to_tensordict
from rbtool.models.policy_file import save_policy
from scripts.fuzzing import forgeries
from scripts.fuzzing.samples import make_metadata, make_steps
from tests.helpers import QUICK_TRAINING

GONE = object()
STORAGE, SAMPLER = "buffer.parts.storage", "buffer.parts.sampler"


def put(root, path, value):
    *parents, last = (int(name) if name.isdigit() else name for name in path.split("."))
    for name in parents:
        root = root[name]
    if value is GONE:
        del root[last]
    else:
        root[last] = value


def forge(folder, path, value):
    content = forgeries.read_manifest(folder)
    put(content, path, value)
    forgeries.write_manifest(folder, content)


@pytest.fixture
def saved(tmp_path):
    """Twelve rows, with frames, text and priorities."""
    storage = LazyTensorStorage(12, store_once=True)
    buffer = ReplayBuffer(storage=storage, sampler=rbtool.PrioritizedSampler())
    notes = {("note",): object_array(map(str, range(12)))}
    buffer.extend(steps_to_tensordict(make_steps(0, 12, width=16) | notes))
    buffer.metadata = make_metadata(16)
    buffer.dumps(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("live", [0.0, 12], "live.0 must be a whole number from 0 on, not 0.0"),
        ("columns", [], "row counts disagree"),
        ("columns.1.key", "action", "columns.1.key must be a list, not 'action'"),
        ("columns.1.key", ["next"], "'next' and 'next.done' overlap"),
        ("columns.1.data.file", "g1-c0.npy", "names a file twice"),
        ("columns.1.data.dtype", ">i8", "unsupported dtype"),
        ("columns.1.data.shape", [0, 2**40], "is empty, and has rows of shape"),
        ("columns.1.data.crc32", [{}], "crc32.0 must be a whole number"),
        ("metadata.action_space", False, "action_space must be a set of keys, not False"),
        ("metadata.observation_space.shape", [30_000, 5_000], "more than 25,000,000 values"),
        ("metadata.env.kwargs", [], "env.kwargs must be a set of keys, not []"),
        ("metadata.reference_scores", [1, 1], "must be two different finite numbers"),
        ("metadata.provenance", {"$nested": 400}, "nested more than 100 deep"),
        ("metadata.provenance", {"$nested": 100_000}, "recursion"),
        ("buffer.code", 0, "buffer.code must be a set of keys, not 0"),
        ("buffer.options.n_step", 10**9, "n_step must be a whole number from 1 to 100,000"),
        (f"{STORAGE}.state.appended", 5, "appended must be a whole number from 12 on, not 5"),
        (f"{STORAGE}.state.tree.children.1", GONE, "names other fields than were saved"),
        (f"{STORAGE}.state.tree.kind", "set", "kind must be tensordict, dict"),
        (f"{STORAGE}.state.tree.shape", [3], "must be what a tensor field holds"),
        (f"{SAMPLER}.options", GONE, "lacks buffer.parts.sampler.options"),
        (f"{SAMPLER}.state.rng", "1", "random state cannot be read"),
        (f"{SAMPLER}.state.highest", {"$float": "nan"}, "highest must be a finite number"),
        (SAMPLER, GONE, "belongs to no part"),
    ],
)
def test_a_manifest_is_refused_by_its_cause(saved, path, value, message):
    forge(saved, path, value)
    with pytest.raises(InputError, match=f"{re.escape(str(saved))}.*{re.escape(message)}"):
        ReplayBuffer.load(saved)


@pytest.mark.parametrize(
    ("file", "array", "message"),
    [
        ("g1-c0.npy", np.full(12, -2), "a frame's number is negative"),
        ("g1-c8-ends.npy", np.arange(12, 0, -1), "it lies outside the file"),
        ("g1-c8.npy", np.full(14, 0xFF, np.uint8), "a cell cannot be read"),
        ("g1-c8.npy", np.full(14, 0xFE, np.uint8), "a cell cannot be read"),
        ("g1-s1-0.npy", np.full(12, np.nan), "a priority is missing, negative or not finite"),
        ("g1-s1-0.npy", np.ones((12, 1)), "must be a flat array"),
        ("g1-s1-0.npy", np.ones(11), "must be a value for each of 12 rows"),
    ],
)
def test_values_that_refer_to_nothing_are_refused(saved, file, array, message):
    forgeries.write_array(saved, file, array)
    with pytest.raises(InputError, match=message):
        ReplayBuffer.load(saved)[:]


def test_options_that_were_given_as_numpy_values_come_back(tmp_path):
    sampler = rbtool.PrioritizedSampler(np.int64(9), beta_end=np.float32(1), beta_steps=np.int32(5))
    buffer = ReplayBuffer(storage=LazyTensorStorage(np.int64(9)), sampler=sampler)
    buffer.extend(torch.arange(4))
    buffer.dumps(tmp_path)
    assert ReplayBuffer.load(tmp_path).sampler.options() == sampler.options()


def test_what_is_too_deep_to_read_is_not_saved_as_plain(tmp_path):
    deep = "x"
    for _ in range(120):
        deep = [deep]
    buffer = ReplayBuffer(storage=LazyTensorStorage())
    buffer.extend({"cell": object_array([deep])})
    with pytest.raises(InputError, match="nested more than 100 deep"):
        buffer.dumps(tmp_path)
    buffer.dumps(tmp_path, allow_pickle=True)
    assert ReplayBuffer.load(tmp_path, allow_pickle=True)[0]["cell"] == deep


@pytest.mark.parametrize(
    ("path", "value"),
    [("buffer.members", 7), ("buffer.members.count", -1), ("buffer.parts.ensemble.options.p", "x")],
)
def test_an_ensembles_manifest_is_refused_and_can_be_saved_over(tmp_path, path, value):
    (member := ReplayBuffer()).extend([1, 2])
    (ensemble := ReplayBufferEnsemble(member)).dumps(tmp_path)
    forge(tmp_path, path, value)
    with pytest.raises(InputError, match=f"damaged: .*{path.split('.')[-1]} must .*{value!r}"):
        ReplayBufferEnsemble.load(tmp_path)
    ensemble.dumps(tmp_path)
    assert len(ReplayBufferEnsemble.load(tmp_path)) == 2


def forge_tensor_file(file, path, value):
    header, tensors = forgeries.read_tensor_file(file)
    if path in tensors:
        tensors[path] = value(tensors[path])
    else:
        put(header, path, value)
    forgeries.write_tensor_file(file, header, tensors)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("observation_space.n", 10**10, "larger than its weights"),
        ("architecture.hidden_sizes", [20_000, 20_000], "larger than its weights"),
        ("action_space.low", "x", "a space cannot be read"),
        ("metadata.env", 3.0, "metadata.env must be a set of keys"),
        ("metadata.frame_stack", 4, "no stacks of 4"),
        ("metadata.checkpoint", "best", "lacks metadata.eval_return"),
        ("layers.0.bias", lambda bias: bias + np.nan, "layers.0.bias is not all finite"),
        ("layers.0.bias", lambda bias: bias.view(np.int32), "layers.0.bias is not all finite"),
        ("encoder.scale", np.zeros_like, "encoder.scale is not all above 0"),
    ],
)
def test_a_policy_is_refused_by_its_cause(tmp_path, path, value, message):
    save_policy(rbtool.Policy(spaces.Discrete(3), spaces.Box(0, 1, (1,)), [4]), tmp_path / "p", {})
    forge_tensor_file(tmp_path / "p", path, value)
    with pytest.raises(InputError, match=f"p is damaged.*{message}"):
        rbtool.load_policy(tmp_path / "p")


@pytest.mark.slow
def test_a_damaged_run_is_refused_and_goes_on_once_it_is_mended(cli, monkeypatch):
    monkeypatch.setattr("rbtool.training.run.draw_curves", lambda *_: None)
    cli.ok("collect collector.total_frames=30 out=d")
    cli.ok(f"train data=d out=r {QUICK_TRAINING}")
    resume, file = "train --resume r train.steps=4", Path("r/checkpoint.safetensors")
    sound = file.read_bytes()
    for path, value, message in [
        ("facts.holdout", GONE, "lacks facts.holdout"),
        ("state.loop.step", "3", "state.loop.step must be a whole number"),
        ("state.samplers", [], "no sampler for each dataset"),
        ("state.agent.random", 5, "must be a set of keys, not 5"),
    ]:
        forge_tensor_file(file, path, value)
        assert message in cli.refused(resume)
        file.write_bytes(sound)
    Path("r/metrics.csv").write_text("step,q\n1,0.5x\n")
    assert "metrics.csv is damaged" in cli.refused(resume)
    Path("r/metrics.csv").unlink()
    cli.ok(resume)
    assert rbtool.load_policy("r").metadata["updates"] == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("~collector.frames_per_batch", "collector.frames_per_batch is required"),
        ("+buffer._target_=rbtool.CsvLogger", "buffer._target_ is not a known key"),
    ],
)
def test_a_config_that_lacks_a_key_or_replaces_a_section_is_refused(cli, change, message):
    assert message in cli.refused(f"collect out=d {change}")


MERGES = "a: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))


@pytest.mark.parametrize("text", [MERGES, "a: &a [*a]", "a: " + "[" * 500, "a: !!bool x"])
def test_yaml_that_expands_or_has_a_wrong_tag_is_refused(cli, text):
    Path("r").mkdir()
    Path("r/config.yaml").write_text(text)
    Path("log.csv").write_text("obs,action\n1,0\n")
    assert "Cannot read r/config.yaml" in cli.refused("train --resume r")
    assert "cannot be read" in cli.refused("inspect-buffer log.csv --schema r/config.yaml")


@pytest.mark.parametrize("change", ["name", "comment"])
def test_a_changed_directory_hides_no_array_of_an_npz(tmp_path, change):
    path = tmp_path / "log.npz"
    np.savez(path, obs=[1.0, 2.0], action=[0, 1], reward=[0.0, 1.0], done=[1, 1])
    content = bytearray(path.read_bytes())
    if change == "name":
        content[content.rindex(b"done.npy") + 7] = ord("x")
    else:  # The length of the comment of the entry before.
        content[content.rindex(b"reward.npy") - 14] = 200
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"log\.npz is damaged"):
        rbtool.inspect_buffer(path)


def test_parquet_text_that_is_not_utf8_is_refused(tmp_path):
    logs = pytest.importorskip("scripts.fuzzing.logs", exc_type=ImportError)
    content = logs.as_parquet(logs.pa.Table.from_pylist(logs.plant_rows()), compression="none")
    (path := tmp_path / "log.parquet").write_bytes(content.replace(b"10:02", b"10\xff02"))
    with pytest.raises(InputError, match=r"log\.parquet is damaged: .*UTF8"):
        rbtool.inspect_buffer(path, schema=logs.PLANT_SCHEMA)


def test_damaged_parquet_statistics_do_not_end_the_process(tmp_path):
    logs = pytest.importorskip("scripts.fuzzing.logs", exc_type=ImportError)
    sound = logs.as_parquet(logs.pa.table({"obs": [0.5, 1.5], "action": [0, 1]}))
    # In the footer's Thrift, this makes `obs` required, which its level histogram contradicts.
    optional, required = b"\x25\x02\x18\x03obs", b"\x25\x00\x18\x03obs"
    assert sound.count(optional) == 1
    (path := tmp_path / "log.parquet").write_bytes(sound.replace(optional, required))
    with pytest.raises(InputError, match=r"log\.parquet is damaged"):
        rbtool.inspect_buffer(path)


def test_an_unknown_zone_or_a_repeated_directive_is_refused(tmp_path):
    logs = pytest.importorskip("scripts.fuzzing.logs", exc_type=ImportError)
    pytest.importorskip("pandas")
    table, path = logs.pa.Table.from_pylist(logs.plant_rows()), tmp_path / "log.parquet"
    path.write_bytes(logs.as_parquet(table))
    with pytest.raises(InputError, match="cannot be read as '%Y%Y'"):
        rbtool.inspect_buffer(
            path, schema=logs.PLANT_SCHEMA | {"time": {"column": "ts", "format": "%Y%Y"}}
        )
    stamps = logs.pa.array(range(12), logs.pa.timestamp("s", "Nowhere/Else"))
    path.write_bytes(logs.as_parquet(table.set_column(4, "mode", stamps)))
    with pytest.raises(InputError, match=r"'mode': its type, .* cannot be read as text"):
        rbtool.inspect_buffer(path, schema=logs.PLANT_SCHEMA)


@pytest.mark.filterwarnings("ignore:The saved")
@pytest.mark.parametrize("sampler", [rbtool.PrioritizedSampler(), rbtool.SliceSampler(slice_len=2)])
def test_a_capacity_beyond_the_memory_is_refused(saved, sampler):
    forge(saved, f"{STORAGE}.options.max_size", 10**13)
    with pytest.raises(InputError, match=r"needs .* of memory"):
        ReplayBuffer.load(saved, sampler=sampler).sample(4)
