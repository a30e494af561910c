"""No command or save replaces what it was not asked to, and failures are kept."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from rbtool import LazyTensorStorage, ReplayBuffer, load_dataset
from rbtool.data.disk import saved_buffer
from rbtool.errors import InputError
from rbtool.models.policy_file import POLICY_FILES
from tests.helpers import QUICK_TRAINING, numbered, run_python
from tests.jobs.support import collected

COUNTER_ENV = "env.id=Counter-v0"
COUNTER = f"collect {COUNTER_ENV} out=d"


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def other_buffer():
    buffer = ReplayBuffer(storage=LazyTensorStorage())
    buffer.extend(numbered(0, 4))
    return buffer


@pytest.mark.parametrize(("stop", "code"), [("fail_at", 1), ("exit_at", 1), ("interrupt_at", 130)])
def test_an_unfinished_collect_is_kept_beside_the_data_it_was_to_replace(cli, stop, code):
    collected(f"{COUNTER_ENV} collector.total_frames=50")
    before = files("d")
    outcome = cli.run(f"{COUNTER} +env.kwargs.{stop}=3 overwrite=true")
    assert outcome.code == code and "d/new.partial" in outcome.out + outcome.err
    assert files("d") == before
    assert cli.json("inspect-buffer d/new.partial --strict")["steps"] == 3

    Path("d/notes.txt").write_text("mine")
    cli.ok(f"{COUNTER} collector.total_frames=20 overwrite=true")
    assert cli.json("inspect-buffer d --strict")["steps"] == 20
    assert "total_frames: 20" in Path("d/config.yaml").read_text()
    assert files("d").keys() & before.keys() == {"config.yaml", "manifest.json"}
    assert Path("d/notes.txt").exists() and not Path("d/new.partial").exists()


@pytest.mark.parametrize(("unwritable", "steps"), [("manifest.json", 50), ("config.yaml", 20)])
def test_new_data_never_lies_beside_the_old_config(cli, monkeypatch, unwritable, steps):
    collected(f"{COUNTER_ENV} collector.total_frames=50")
    before, replace_file = files("d"), saved_buffer.replace_file

    def replace_or_fail(path, content):
        if path == Path("d", unwritable):
            raise OSError("The disk is full")
        replace_file(path, content)

    monkeypatch.setattr(saved_buffer, "replace_file", replace_or_fail)
    assert cli.run(f"{COUNTER} collector.total_frames=20 overwrite=true").code == 1
    assert (len(ReplayBuffer.load("d")), len(ReplayBuffer.load("d/new.partial"))) == (steps, 20)
    assert files("d") == before if steps == 50 else "config.yaml" not in files("d")


def test_converting_over_collected_data_drops_its_config(cli):
    collected(f"{COUNTER_ENV} collector.total_frames=50")
    cli.ok("collect out=other collector.total_frames=30")
    cli.ok("convert other d --overwrite")
    assert len(ReplayBuffer.load("d")) == 30 and "config.yaml" not in files("d")


@pytest.mark.parametrize(
    "paths",
    [
        "'logs/*.parquet' logs/day3.parquet",
        "'**/day?.parquet' logs/day3.parquet",
        "'logs/*.parquet' logs/day4.parquet",
        "'logs/*.parquet' alias/day3.parquet",
        "'alias/*.parquet' logs/day3.parquet",
        "'lo*' logs/day3.parquet",
        "logs logs/day3.parquet",
        "links logs/day3.parquet",
        "'links/*' logs/day3.parquet",
        "logs/day3.parquet links/latest.parquet",
        "'logs/*.parquet' logs --to minari",
        "'logs/*.parquet' fit.parquet --validation logs/day3.parquet",
        "d logs/day3.parquet --schema logs/day3.parquet",
    ],
)
def test_convert_never_writes_among_its_sources(cli, paths):
    collected(f"{COUNTER_ENV} collector.total_frames=30")
    cli.ok("convert d logs/day3.parquet")
    Path("alias").symlink_to("logs")
    Path("links").mkdir()
    Path("links/latest.parquet").symlink_to("../logs/day3.parquet")
    before = files("logs")
    assert "somewhere else" in cli.refused(f"convert {paths} --overwrite")
    assert files("logs") == before
    cli.ok("convert 'logs/day*.parquet' logs/all.parquet")


def test_convert_knows_where_a_minari_id_leads(cli, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("store").absolute()))
    collected(f"{COUNTER_ENV} collector.total_frames=30")
    cli.ok("convert d store/counter-v0 --to minari")
    assert "overlap" in cli.refused("convert counter-v0 store/counter-v0 --to minari --overwrite")


def test_export_never_replaces_its_policy(cli):
    collected(f"{COUNTER_ENV} collector.total_frames=30")
    cli.ok(f"train agent=bc data=d out=run {QUICK_TRAINING}")
    shutil.copy(Path("run", POLICY_FILES["final"]), "policy.pt2")
    assert "overlap" in cli.refused("export policy.pt2 policy.pt2 --overwrite")


@pytest.mark.parametrize("made", ["d", "converted"])
def test_dumps_replaces_a_commands_data_only_if_it_came_from_there(cli, made):
    collected(f"{COUNTER_ENV} collector.total_frames=30")
    cli.ok("convert d converted")
    for own in (ReplayBuffer.load(made), load_dataset(made), None):
        before = files(made)
        for other in (other_buffer(), other_buffer().storage):
            with pytest.raises(InputError, match=r"overwrite=True|whole buffer"):
                other.dumps(made)
        assert files(made) == before
        if own is not None:
            own.extend(own[:3])
            own.dumps(made)
            own.dumps(made)
    assert len(ReplayBuffer.load(made)) == 33
    other_buffer().dumps(made, overwrite=True)
    assert len(ReplayBuffer.load(made)) == 4 and "config.yaml" not in files(made)
    other_buffer().dumps(made)


def test_dumps_does_not_replace_a_runs_replay_buffer(cli):
    online = "mode=online env=cartpole agent=dqn collector.init_random_frames=50"
    cli.ok(f"train {online} {QUICK_TRAINING} out=run")
    with pytest.raises(InputError, match="overwrite=True"):
        other_buffer().dumps("run/replay")


def test_dumps_keeps_rows_that_were_collected_after_the_load(cli):
    collected(f"{COUNTER_ENV} collector.total_frames=30")
    buffer = ReplayBuffer.load("d")
    cli.ok(f"{COUNTER} collector.total_frames=30 append=true")
    with pytest.raises(InputError, match="overwrite=True"):
        buffer.dumps("d")
    buffer.dumps("copy")
    other_buffer().dumps("copy")  # No command made that one.
    assert len(ReplayBuffer.load("d")) == 60


@pytest.mark.slow
@pytest.mark.parametrize("own_list", [None, "buy milk\n", "48213\n48214\n"])
def test_a_sweep_records_every_job_and_spares_a_list_of_the_users(cli, own_list):
    Path("s").mkdir()
    if own_list:
        Path("s/jobs.txt").write_text(own_list)
    line = "collect -m env.id=Counter-v0 out=s collector.total_frames=9 +env.kwargs.fail_at=99,0"
    assert cli.run(line).code == 1
    done, failed = json.loads(Path("s/sweep.json").read_text())["jobs"]
    assert (done["status"], done["error"], failed["status"]) == ("done", None, "failed")
    assert "the motor is on fire" in failed["error"] and "helpers.py" in failed["traceback"]
    assert "+env.kwargs.fail_at=0" in failed["overrides"]
    assert Path("s/jobs.txt").read_text() == (own_list or "0\n1\n")
    cli.ok(line.replace("99,0", "99") + " overwrite=true")
    assert Path("s/jobs.txt").read_text() == (own_list or "0\n")
    assert json.loads(Path("s/sweep.json").read_text())["earlier"] == [[done, failed]]


@pytest.mark.slow
def test_a_job_whose_config_cannot_be_resolved_is_recorded(cli):
    assert cli.run("collect -m 'seed=0,${nope}' collector.total_frames=9 out=s").code == 1
    done, failed = json.loads(Path("s/sweep.json").read_text())["jobs"]
    assert done["status"] == "done" and "'nope' not found" in failed["error"]


def test_a_sweep_refuses_a_file_with_its_records_name(cli):
    Path("s").mkdir()
    Path("s/sweep.json").write_text('{"lr": [1, 2]}')
    assert "Move it away" in cli.refused("collect -m seed=0,1 out=s")


def test_a_sweep_keeps_failures_but_no_variables_value(cli, monkeypatch):
    monkeypatch.setenv("TASK", "Hunter2-v0")
    assert cli.run("collect -m seed=0,1 'env.id=${oc.env:TASK}' out=s").code == 1
    record = Path("s/sweep.json").read_text()
    assert "Hunter2" not in record
    assert [job["status"] for job in json.loads(record)["jobs"]] == ["failed", "failed"]


def test_a_device_that_rbtool_does_not_run_on_is_refused(cli):
    collected(f"{COUNTER_ENV} collector.total_frames=30")
    assert "Choose from: auto, cpu, cuda" in cli.refused("train data=d device=mps")
    for line in ("train data=d device.policy=mps", "collect device.storage=xpu"):
        assert "Use cpu" in cli.refused(line)
    with pytest.raises(InputError, match="Use cpu"):
        LazyTensorStorage(device="mps")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
def test_a_job_on_a_log_of_many_files_needs_few_open_files(tmp_path):
    for day in range(150):
        (tmp_path / f"{day}.csv").write_text(
            f"episode,obs,action,reward\n{day},0,0,1\n{day},1,1,0\n"
        )
    code = """
import os, resource, sys, rbtool
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
os.chdir(sys.argv[1])
steps = rbtool.convert("*.csv", "merged")["target"]["steps"]
print(steps, rbtool.train("agent=bc", "train.steps=2", data="merged", out="run").updates)
"""
    assert run_python(code, tmp_path).split()[-2:] == ["300", "2"]


def test_running_out_of_open_files_names_the_way_out(cli, monkeypatch):
    def no_descriptor_left(*_):
        raise OSError(24, "Too many open files")

    collected(f"{COUNTER_ENV} collector.total_frames=30")
    monkeypatch.setattr("rbtool.data.disk.array_file.MappedArrayFile.__init__", no_descriptor_left)
    monkeypatch.setattr("rbtool.collectors.workers.process.WorkerProcess", no_descriptor_left)
    for line in ("inspect-buffer d", "collect collector=sync"):
        outcome = cli.run(line)
        assert (outcome.code, outcome.err.count("\n")) == (1, 1) and "ulimit -n" in outcome.err
