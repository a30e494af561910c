"""Several libraries store one flag for terminals and time limits."""

import json
from pathlib import Path

import numpy as np
import pytest

from rbtool.jobs.inspect_buffer import inspect_buffer
from tests.analysis.support import save, walks

pytest.importorskip("pyarrow")

DAYS = "day1.csv day2.csv day10.csv"


@pytest.fixture(autouse=True)
def days(cli):
    """Twelve steps in two episodes, which both run over midnight."""
    for number, name in enumerate(DAYS.split()):
        rows = [f"{n / 2},{n % 2},1,{n in (5, 11)}" for n in range(4 * number, 4 * number + 4)]
        Path(name).write_text("\n".join(["obs,action,reward,terminated", *rows]))


def test_files_named_one_by_one_are_the_log_that_their_pattern_is(cli):
    assert "read as one log" in cli.ok("convert day1.csv day10.csv day2.csv out").err
    for source in ("out", "day*.csv", DAYS):
        report = cli.json(f"inspect-buffer {source}")
        assert (report["episodes"], report["length"]["min"], report["transitions"]) == (2, 6, 12)


def test_patterns_and_whole_datasets_stay_apart(cli):
    assert cli.json("convert day1*.csv day2*.csv out")["target"]["episodes"] == 3
    for name in "ab":
        cli.ok(f"convert {DAYS} {name}.parquet")
    report = cli.json(f"convert a.parquet {DAYS} b.parquet all")
    assert [source["steps"] for source in report["sources"]] == [12, 12, 12]


def test_rllib_shards_are_joined_too(cli):
    for n in range(2):
        batch = {"type": "SampleBatch", "eps_id": [7], "obs": [[n]], "new_obs": [[n + 1]]}
        batch |= {"actions": [n], "rewards": [1.0], "dones": [n == 1]}
        Path(f"{n}.json").write_text(json.dumps(batch))
    target = cli.json("convert 0.json 1.json out")["target"]
    assert (target["steps"], target["episodes"]) == (2, 1)


def test_refusals(cli):
    save("d", walks())
    assert "given twice" in cli.refused("convert day1.csv ./day1.csv out")
    assert "not files of one log" in cli.refused("inspect-buffer day1.csv d")


def write_imitation(folder, lengths):
    steps = sum(lengths)
    np.savez(
        folder / "rollouts.npz",
        obs=np.random.default_rng(0).normal(size=(steps + len(lengths), 2)),
        acts=np.arange(steps) % 2,
        rews=np.ones(steps),
        indices=np.cumsum(lengths)[:-1],
        terminal=np.ones(len(lengths), bool),
    )
    return folder / "rollouts.npz"


def write_rllib(folder, lengths):
    lines = []
    for episode, length in enumerate(lengths):
        seen = np.random.default_rng(episode).normal(size=(length + 1, 2)).tolist()
        batch = {"eps_id": [episode] * length, "obs": seen[:-1], "new_obs": seen[1:]}
        batch |= {"actions": [0] * length, "rewards": [1.0] * length}
        lines.append(json.dumps(batch | {"dones": [False] * (length - 1) + [True]}))
    (folder / "output.json").write_text("\n".join(lines))
    return folder / "output.json"


@pytest.mark.parametrize("write", [write_imitation, write_rllib])
@pytest.mark.parametrize(
    ("lengths", "schema", "terminated", "truncated"),
    [
        ([50, 17, 50, 50], None, 1, 3),
        ([50, 17, 50, 50], {"missing": "split"}, 1, 3),
        ([50, 17, 50, 50], {"ends": "terminal"}, 4, 0),
        ([50, 17, 50, 50], {"time_limit": 17}, 3, 1),
        ([13, 13, 13, 13], None, 4, 0),
        ([50, 50, 50, 61], None, 4, 0),
        ([50, 50, 50, 49, 48, 47], None, 6, 0),
    ],
)
def test_a_pile_at_a_round_length_is_a_time_limit(
    tmp_path, write, lengths, schema, terminated, truncated
):
    report = inspect_buffer(write(tmp_path, lengths), schema=schema)
    assert (report["terminated"], report["truncated"]) == (terminated, truncated)
    assert report["transitions"] == sum(lengths)
    assert "unused_schema_key" not in {problem["kind"] for problem in report["problems"]}
