"""A user's logger, and W&B, which runs only in its offline mode here."""

import json
import os
import struct
from pathlib import Path

import pytest
import yaml

import rbtool
from tests.jobs.support import SMALL, collected, metrics

QUICK = f"{SMALL} train.steps=2 train.log_every=1 env=none data=d"
SECRET = "hunter2-token"


@pytest.fixture(autouse=True)
def data(cli):
    collected("env=cartpole collector.total_frames=90")


class Recorder:
    def __init__(self, token=None):
        self.token, self.events = token, []

    def log_config(self, config):
        self.events.append(config)

    def log(self, step, metrics):
        self.events.append(step)

    def close(self):
        self.events.append("closed")


def test_a_logger_gets_the_saved_config_first_and_is_closed(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    made = []

    def make(token):
        made.append(Recorder(token))
        return made[-1]

    rbtool.train(QUICK.split(), "logger.token=${oc.env:TOKEN}", logger=make, out="r")
    config, *rest = made[0].events
    assert (made[0].token, rest) == (SECRET, [1, 2, "closed"])
    assert config["logger"] == {"_target_": "<given>.make", "token": "${oc.env:TOKEN}"}
    assert yaml.safe_load(yaml.safe_dump(config)) == config
    assert config["agent"]["hidden_sizes"] == [8] and config["train"]["steps"] == 2


def test_an_instance_is_its_owners_to_close():
    logger = Recorder()
    run = rbtool.train(QUICK.split(), logger=logger)
    with pytest.raises(rbtool.InputError, match=r"pass logger=\.\.\. again"):
        rbtool.train(resume=run)
    rbtool.train("train.steps=3", resume=run, logger=logger)
    first, one, two, second, three = logger.events
    assert (first["train"]["steps"], one, two, second["train"]["steps"], three) == (2, 1, 2, 3, 3)
    assert rbtool.train("train.steps=4", resume=run, logger="csv").updates == 4


def test_a_class_with_its_own_config_option_keeps_it():
    seen = []

    class Older:
        def __init__(self, config: str):
            seen.append(config)

        def log(self, step, metrics):
            seen.append(step)

    rbtool.train(QUICK.split(), "logger.config=mine.ini", logger=Older)
    assert seen == ["mine.ini", 1, 2]


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    """W&B with no way out: offline, without its error reports, and with none of the user's keys."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    settings |= {"BASE_URL": "http://127.0.0.1:9", "X_DISABLE_STATS": "true"}
    settings |= {f"{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def wandb_records(file):
    """Read W&B's log: after a header, blocks of 32 KiB that hold the pieces of its records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(pieces)
            pieces = b""


def wandb_runs():
    def values(items):
        return {one.key or ".".join(one.nested_key): json.loads(one.value_json) for one in items}

    runs = []
    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        run = {"config": {}, "rows": []}
        for record in wandb_records(file):
            run["config"] |= values(record.config.update)
            if record.HasField("run"):
                run["run"] = record.run
            elif record.HasField("history"):
                run["rows"].append(values(record.history.item))
            elif record.HasField("exit"):
                run["exit_code"] = record.exit.exit_code
        runs.append(run)
    return runs


@pytest.mark.slow
def test_wandb_records_the_config_and_the_metrics_and_resumes(cli, wandb, monkeypatch):
    monkeypatch.setenv("RATE", "0.0012345")
    rate = "${oc.decode:${oc.env:RATE}}"
    keys = f"logger=wandb logger.project=trial logger.tags=[a,b] 'agent.critic_lr={rate}'"
    cli.ok(f"train {QUICK} {keys} out=r")
    cli.ok("train --resume r --trust train.steps=3")
    first, second = wandb_runs()
    run = first["run"]
    assert (run.project, run.display_name, list(run.tags)) == ("trial", "r", ["a", "b"])
    assert run.run_id == second["run"].run_id == Path("r/wandb-id.txt").read_text()
    assert first["config"]["agent"]["critic_lr"] == rate
    assert [one["config"]["train"]["steps"] for one in (first, second)] == [2, 3]
    rows = first["rows"] + second["rows"]
    assert [row["step"] for row in rows] == [1, 2, 3]
    expected = [float(row["q"]) for row in metrics("r")]
    assert [row["q"] for row in rows] == pytest.approx(expected, rel=1e-5)
    assert first["exit_code"] == 0 and wandb.run is None

    cli.ok(f"train {QUICK} logger=wandb logger.entity=them out=r overwrite=true")
    third = wandb_runs()[-1]["run"]
    assert third.display_name == "r"
    assert third.run_id == Path("r/wandb-id.txt").read_text() != run.run_id
    with pytest.raises(rbtool.InputError, match="to the W&B account them"):
        rbtool.train(resume="r")


@pytest.mark.slow
def test_wandb_groups_a_sweep(cli, wandb):
    cli.ok(f"train -m seed=4,5 {QUICK} logger=wandb out=trials")
    runs = [(one["run"].run_group, one["run"].display_name) for one in wandb_runs()]
    assert runs == [("trials", "trials/0"), ("trials", "trials/1")]


@pytest.mark.slow
def test_wandb_is_told_of_a_failure(wandb):
    class Failing(rbtool.CQL):
        def update(self, batch):
            if self.updates:
                raise RuntimeError("broken")
            return super().update(batch)

    with pytest.raises(RuntimeError, match="broken"):
        rbtool.train(QUICK.split(), agent=Failing, logger="wandb")
    assert [one["exit_code"] for one in wandb_runs()] == [1]


@pytest.mark.slow
def test_a_refusal_by_wandb_leaves_nothing_behind(wandb):
    with pytest.raises(rbtool.InputError, match="W&B did not start"):
        rbtool.train(QUICK.split(), "logger.project=a/b", logger="wandb", out="r")
    assert not list(Path("r").glob("*"))
