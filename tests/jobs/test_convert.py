import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rbtool
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    DONE,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TIMESTAMP,
    TRUNCATED,
    concatenate,
)
from rbtool.sources import open_source
from tests.analysis.support import LENGTHS, interleaved, save, walks
from tests.helpers import write_d3rlpy_v1


def read(path):
    return concatenate(list(open_source(path).chunks()))


def paying(path):
    """Which of the walks are there."""
    return np.unique(read(path)[REWARD]).tolist()


@pytest.fixture
def data(cli):
    steps = walks()
    steps["site",] = np.array(["north", "south", "east"], object)[steps[EPISODE_ID] % 3]
    save("d", interleaved(steps))
    return steps


@pytest.mark.parametrize("to", ["rbtool", "minari", "d4rl", "torchrl", "parquet"])
def test_every_value_survives_and_episodes_are_untangled(cli, data, to, monkeypatch):
    if to == "parquet":
        pytest.importorskip("pyarrow")
    monkeypatch.setattr("rbtool.data.dataset.CHUNK_BYTES", 2000)
    cli.ok(f"convert d out-v0 --to {to}")
    found = read("out-v0")
    for key in (OBSERVATION, ACTION, NEXT_OBSERVATION, REWARD, TERMINATED, TRUNCATED, EPISODE_ID):
        np.testing.assert_array_equal(found[key], data[key])
    assert "--overwrite" in cli.refused(f"convert d out-v0 --to {to}")
    cli.ok(f"convert d out-v0 --to {to} --top 0.5 --overwrite")
    assert paying("out-v0") == [3, 4, 5]
    assert sorted(path.name for path in Path().iterdir()) == ["d", "out-v0"]


def test_what_a_format_cannot_hold_is_named(cli, data):
    assert "site" in cli.ok("convert d out.h5 --to d3rlpy").err
    assert cli.json("inspect-buffer out.h5")["transitions"] == sum(LENGTHS)


@pytest.mark.parametrize(
    ("options", "kept", "dropped"),
    [
        ("--min-return 144 --max-return 376", [2, 3, 4], {"min_return": 2, "max_return": 1}),
        ("--min-length 61 --max-length 72", [1, 2], {"min_length": 1, "max_length": 3}),
        ("--max-length 94 --top 0.4", [3, 4], {"max_length": 1, "top": 3}),
    ],
)
def test_filters(cli, data, options, kept, dropped):
    report = cli.json(f"convert d out {options}")
    assert paying("out") == kept
    assert report["dropped_episodes"] == dropped


def test_merging_gives_new_ids_and_dedupe_undoes_it(cli, data):
    save("e", walks(seed=1) | {REWARD: walks()[REWARD].astype(np.float64)})
    assert "has no 'site'" in cli.ok("convert d e d all").err
    merged = read("all")
    assert (merged[EPISODE_ID].max(), merged[REWARD].dtype) == (17, np.float64)
    assert cli.json("convert all once --dedupe")["dropped_episodes"] == {"dedupe": 6}


def test_a_source_without_lost_successors_merges_with_one_that_has_some(cli):
    cli.ok("collect collector.total_frames=30 out=d")
    write_d3rlpy_v1("a.h5")
    cli.ok("convert d a.h5 all")
    report = cli.json("inspect-buffer all")
    assert (report["steps"], report["transitions"], report["env"]["id"]) == (36, 35, "CartPole-v1")


def test_splits(cli, data):
    cli.ok("convert d t1 --validation v1 --validation-fraction 0.34")
    assert (len(paying("v1")), sorted(paying("t1") + paying("v1"))) == (2, list(range(6)))

    cli.ok("convert d t2 --validation v2 --split-by site=south --drop site")
    assert (paying("t2"), paying("v2")) == ([0, 2, 3, 5], [1, 4])
    cli.ok("convert d t3 --validation v3 --split-by site")
    assert paying("v3") in ([0, 3], [1, 4], [2, 5])

    cli.ok("convert d t4 --validation v4 --split-by time --validation-fraction 0.2")
    early, late = read("t4"), read("v4")
    np.testing.assert_array_equal(late[TIMESTAMP], data[TIMESTAMP][-93:])
    assert (len(early[DONE]), early[DONE][-1].item()) == (372, False)


def test_dropping_and_renaming_part_of_an_observation_carries_its_successor_and_space(cli):
    steps, box = walks(), spaces.Box(-50, 50, (3,))
    for root in (OBSERVATION, NEXT_OBSERVATION):
        steps[*root, "junk"], steps[*root, "arm"] = steps[root] * np.nan, steps.pop(root)
    save("d", steps, Metadata(spaces.Dict(junk=box, arm=box)))
    line = "convert d out --drop observation.junk --rename observation.arm=observation"
    assert cli.ok(line).err == ""
    np.testing.assert_array_equal(read("out")[NEXT_OBSERVATION], walks()[NEXT_OBSERVATION])
    assert rbtool.load_dataset("out").metadata.observation_space == box


def test_a_schema_repairs_time_limits(cli):
    save("d", walks([40, 12, 40, 40]))
    Path("s.yaml").write_text("time_limit: 40")
    cli.ok("convert d out --schema s.yaml")
    report = cli.json("inspect-buffer out --strict")
    assert (report["terminated"], report["truncated"], report["problems"]) == (1, 3, [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("d", "source and a target"),
        ("d d --overwrite", "overlap"),
        ("d out.h5", "--to d4rl"),
        ("d out --to d4lr", "Did you mean 'd4rl'"),
        ("d out --validation v --validation-fraction 1", "between 0 and 1"),
        ("d out --validation v --seed -1", "--seed must be"),
        ("d out.csv", "writes no .csv"),
        ("d new/out --min-return 1e9", "leave no episode"),
        ("d out --top 10", "at most 1"),
        ("d out --drop sit", "'site'"),
        ("d out --rename site=action", "both"),
        ("d out --rename site=a --rename site=b", "two names"),
        ("d out --split-by time", "--validation"),
        ("d out --validation v --split-by site=west", "north"),
        ("d out --validation v --split-by timestamp", "changes inside episode"),
        ("d out --to d4rl --drop action", "needs 'action'"),
    ],
)
def test_refusals(cli, data, line, cause):
    assert cause in cli.refused(f"convert {line}")


@pytest.mark.parametrize("to", ["rbtool", "minari"])
def test_other_files_are_never_replaced(cli, data, to):
    Path("mine-v0").mkdir()
    Path("mine-v0/notes.txt").write_text("keep")
    assert "left as it is" in cli.refused(f"convert d mine-v0 --to {to} --overwrite")


def test_damage_is_not_copied(cli, data):
    file = Path("d/g1-c0.npy")
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert "checksum" in cli.refused("convert d out")


def test_python_takes_data_in_memory(cli, data):
    buffer = rbtool.load_dataset("d")
    assert rbtool.convert([buffer, "d"], "out", min_length=100)["target"]["steps"] == 210
    shutil.rmtree("d")
    assert paying("out") == [5]


def test_a_foreign_folder_keeps_its_link_and_its_mode(cli, monkeypatch):
    cli.ok("collect collector.total_frames=50 out=d")
    Path("real").mkdir(mode=0o700)
    Path("link").symlink_to("real")
    cli.ok("convert d link --to torchrl")
    assert Path("link").is_symlink()
    assert Path("real").stat().st_mode & 0o777 == 0o700
    assert cli.json("inspect-buffer real")["steps"] == 50
    monkeypatch.chdir("real")
    assert "the working folder" in cli.refused("convert ../d . --to torchrl --overwrite")
