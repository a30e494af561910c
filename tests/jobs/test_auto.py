"""`agent=auto` and `train.budget`, on one-step decisions, which are quick to learn and to judge."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import rbtool
from rbtool.config.groups import built_in_options
from rbtool.evaluation.judge.estimator import Deadline
from rbtool.jobs.evaluate import build_judge
from rbtool.logs.schema import Schema
from rbtool.models.structure import Structure
from rbtool.sources import open_source
from rbtool.training import workers
from rbtool.training.data import TrainingData
from rbtool.training.selection import standing
from tests.helpers import child_environment
from tests.jobs.support import collected, weights

TINY = {"updates": 40, "hidden_sizes": [8]}
CLONE = {"agent": "bc", **TINY}
LEARNER = {"agent": "dqn", **TINY, "critic_lr": 0.05, "polyak_rate": 1.0}
updates = []
"""The class of the agent, for each update that a `Counted` has made in this process."""


class Counted(rbtool.DQN):
    def update(self, batch):
        updates.append(type(self))
        if str(len(updates)) == os.environ.get("INTERRUPT_AT"):
            signal.raise_signal(signal.SIGINT)
        return super().update(batch)


class Contrary(Counted):
    def update(self, batch):
        return super().update(batch.clone().set(("next", "reward"), -batch["next", "reward"]))


class Diverging(rbtool.DQN):
    def update(self, batch):
        return super().update(batch) | {"td_loss": torch.tensor(torch.nan)}


class Stuck(rbtool.DQN):
    """Learns, and then hangs in one update, with its process's id in a file."""

    def update(self, batch):
        if self.updates == 30:
            Path("stuck").write_text(str(os.getpid()))
            time.sleep(100)
        return super().update(batch)


class Dying(rbtool.DQN):
    def update(self, batch):
        os.kill(os.getpid(), signal.SIGKILL)


def unconvincing(estimator):
    """Stands in for the test of a judge's simulator, which then asks for another stage."""
    return SimpleNamespace(reproduces_log=False)


def own(agent_class):
    options = {key: value for key, value in LEARNER.items() if key != "agent"}
    return {"_target_": f"tests.jobs.test_auto.{agent_class.__name__}", **options}


def plan(**candidates):
    """Write a config with these candidates and a clone, and return the arguments that use it."""
    agent = built_in_options("agent")["auto"] | {"candidates": {"clone": CLONE, **candidates}}
    Path("conf/agent").mkdir(parents=True, exist_ok=True)
    Path("conf/agent/mine.yaml").write_text(yaml.safe_dump(agent, sort_keys=False))
    return "--config-dir conf agent=mine train.batch_size=64"


def decisions(count=1500, turns_at=1.0, gain=1.0):
    """Random choices, of which the state's parity earns `gain`, or loses it after `turns_at`."""
    random = np.random.default_rng(0)
    state, action = random.integers(2, size=(2, count))
    sign = np.where(np.arange(count) < turns_at * count, gain, -gain)
    return {
        "state": state,
        "choice": action,
        "reward": sign * (action == state) + 0.1 * random.normal(size=count),
        "terminated": np.ones(count, int),
    }


def log(**how):
    columns = decisions(**how)
    rows = np.column_stack(list(columns.values()))
    np.savetxt("log.csv", rows, "%g", ",", header=",".join(columns), comments="")
    Path("log.yaml").write_text("{observation: [state], action: choice, reward: reward}")
    return "data=log.csv schema=log.yaml"


def selection(run):
    record = json.loads(Path(run, "selection.json").read_text())
    return record | {"candidates": {one["name"]: one for one in record["candidates"]}}


class WorkerInThisProcess:
    def __init__(self, on_message, *_):
        self._on_message = on_message

    def send(self, message):
        if isinstance(message, bytes):
            self._shared = pickle.loads(message)
            return
        answer = workers._answer(message, self._shared)
        if str(len(updates)) == os.environ.get("INTERRUPT_AT"):
            raise KeyboardInterrupt
        self._on_message(self, answer)

    def ask_to_stop(self):
        pass

    def end(self, seconds):
        pass


@pytest.fixture
def here(monkeypatch, hasty_judging):
    """Spares the seconds in which a worker imports torch."""
    monkeypatch.setattr(workers, "WorkerProcess", WorkerInThisProcess)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    updates.clear()
    handler = signal.getsignal(signal.SIGALRM)
    yield
    signal.signal(signal.SIGALRM, handler)


def test_the_best_candidate_becomes_a_run_like_any_other(cli, here):
    keys = plan(bad=own(Contrary), good=LEARNER, edac={"agent": "edac", **TINY}, nan=own(Diverging))
    printed = cli.ok(f"train {keys} {log()} agent.finalists=1 agent.gamma=0.9 out=r").out
    assert "Kept good." in printed and "Verdict: the policy is better" in printed
    found = selection("r")
    outcomes = {name: (one["status"], one["updates"]) for name, one in found["candidates"].items()}
    assert outcomes == {
        "clone": ("lost", 40),
        "bad": ("dropped", 10),
        "good": ("kept", 40),
        "edac": ("left out", 0),
        "nan": ("failed", 0),
    }
    assert "cannot act in" in found["candidates"]["edac"]["reason"]
    assert "diverged" in found["candidates"]["nan"]["reason"]
    assert rbtool.load_policy("r")([[0.0], [1.0]]).tolist() == [0, 1]
    assert rbtool.load_policy("r/candidates/good").metadata["gamma"] == 0.9
    report = rbtool.evaluate("r", data="log.csv")
    assert (report["part"], report["estimate"]) == ("holdout", found["estimate"])

    assert "init_from=r/candidates/NAME" in cli.refused("train init_from=r")
    cli.ok("train init_from=r/candidates/good train.steps=1 out=further")
    cli.ok(f"train {plan(other=LEARNER)} {log()} out=r overwrite=true")
    assert sorted(path.name for path in Path("r/candidates").iterdir()) == ["clone", "other"]
    assert selection("r")["winner"] == "other" and not Path("r/new.partial").exists()


@pytest.mark.campaign
def test_the_other_keys_and_commands_work(cli, here, monkeypatch):
    cli.ok("collect env=pendulum collector.total_frames=3000 out=d")
    line = f"train {plan(iql={'agent': 'iql', **TINY})} data=d train.eval_episodes=1"
    monkeypatch.setenv("RATE", "0.00123")
    keys = [
        "buffer.n_step=2 buffer.frame_stack=2 sampler=prioritized storage=memmap",
        "logger._target_=tests.jobs.support.Notes +logger.name=notes",
        "'+agent.candidates.iql.actor_lr=${oc.decode:${oc.env:RATE}}'",
    ]
    assert "Final policy's return" in cli.ok(f"{line} {' '.join(keys)} out=r").out
    assert Path("r/notes").read_text().split()[-2:] == ["40", "closed"]
    assert not any("0.00123" in file.read_text() for file in Path("r").rglob("config.yaml"))
    assert rbtool.evaluate("r", data="d")["estimate"] == selection("r")["estimate"]
    cli.ok("export r policy.pt2")
    cli.ok("collect env=pendulum policy=checkpoint policy.path=r collector.total_frames=9 out=c")
    cli.ok("train mode=finetune init_from=r/candidates/iql collector.total_frames=9 --trust out=f")
    assert "data_weights" in cli.refused(f"{line} train.data_weights=[1] out=refused")
    assert not Path("refused").exists()

    cli.ok(f"{line} -m seed=0,1 out=sweep")
    assert len(rbtool.evaluate("sweep", episodes=1)["groups"]) == 1
    buffer = rbtool.load_dataset("d")
    run = rbtool.train("agent=mine", config_dir="conf", data=buffer, out="m")
    assert run.final_return is not None and run.selection["estimate"]["steps"] == 600


def test_the_clone_is_kept_where_nothing_is_favoured_or_can_be_judged(cli, here):
    printed = cli.ok(f"train {plan(bad=own(Contrary))} {log()} out=r").out
    assert "Kept clone. The evidence favours no candidate" in printed
    assert torch.equal(weights("r"), weights("r/candidates/clone"))
    for count, cause in ((15, "No candidate could be judged"), (60, "held-out part cannot be")):
        printed = cli.ok(f"train {plan(good=LEARNER)} {log(count=count)} out={count}").out
        assert "Kept clone." in printed and cause in printed and "Verdict: cannot tell" in printed
    clone, good = selection("60")["candidates"].values()
    assert good["bound"] > clone["bound"] and good["reason"] == "its figure could not be checked"


def test_a_choice_that_is_worse_on_the_held_out_steps_gives_way_to_the_clone(cli, here):
    line = f"train {plan(good=LEARNER)} {log(turns_at=0.8)} train.holdout_by=time out=r"
    assert "Verdict on good, which was not kept: the policy is worse" in cli.ok(line).out
    assert (selection("r")["winner"], selection("r")["verdict_of"]) == ("clone", "good")
    assert rbtool.load_policy("r").metadata["agent"] == "BC"


def test_resuming_repeats_no_update_and_gives_the_same_policy(cli, here, monkeypatch):
    line = f"train {plan(bad=own(Contrary), good=own(Counted))} {log()} agent.finalists=1"
    cli.ok(f"{line} out=whole")
    uninterrupted = updates.copy()
    updates.clear()
    monkeypatch.setenv("INTERRUPT_AT", "30")
    assert cli.run(f"{line} out=r").code == 130
    assert json.loads(Path("r/run.json").read_text())["status"] == "interrupted"
    monkeypatch.delenv("INTERRUPT_AT")
    assert "same candidates" in cli.refused("train --resume r --trust agent.finalists=2")
    for _ in range(2):
        cli.ok("train --resume r --trust")
        assert updates == uninterrupted
        assert torch.equal(weights("r"), weights("whole"))


@pytest.mark.slow
def test_an_update_that_outlasts_its_time_is_abandoned(cli, here):
    outcome = cli.ok(f"train {plan(slow=own(Stuck))} {log()} train.budget=10s out=r")
    assert "Time was short" in outcome.out
    assert rbtool.load_policy("r").metadata["updates"] == 30


def test_a_longer_budget_makes_a_longer_plan_which_resuming_keeps(cli, here):
    cli.ok(f"train {plan(good=LEARNER)} {log()} train.budget=20min out=r")
    cli.ok("train --resume r train.budget=1h")
    assert rbtool.load_policy("r").metadata["updates"] == 80
    assert yaml.safe_load(Path("r/config.yaml").read_text())["agent"]["effort"] == 2


@pytest.mark.slow
def test_long_episodes_are_judged_by_all_their_states_and_a_rough_simulator_ranks_nothing(
    cli, here, monkeypatch
):
    monkeypatch.setattr("rbtool.models.simulator.GREAT_DOUBT", 1e-30)
    monkeypatch.setattr("rbtool.models.simulator.Simulator.is_linear", False)
    monkeypatch.setattr("rbtool.models.simulator.find_structure", lambda *_: Structure())
    methods = []

    def noting(verdict, fine):
        methods.append(verdict.grounds.method)
        return standing(verdict, fine)

    monkeypatch.setattr("rbtool.jobs.candidates.standing", noting)
    collected("env=pendulum collector.total_frames=4000 +env.kwargs.max_episode_steps=20")
    cli.ok(f"train {plan()} data=d agent.gamma=0.8 train.eval_every=0 out=r")
    assert methods == ["fqe", "model"]  # Critics value the clone once, and then the verdict comes.
    assert selection("r")["estimate"]["starts"] == "all"
    assert rbtool.evaluate("r", data="d")["estimate"] == selection("r")["estimate"]


def test_an_absurd_budget_gives_the_clone_and_says_so(cli, here):
    outcome = cli.ok(f"train {plan(good=LEARNER)} {log()} train.budget=1ms out=r")
    assert "train.budget=0.001s is too small" in outcome.err and "Kept clone." in outcome.out
    assert "rbtool train --resume r train.budget=10min" in outcome.out


def test_a_judge_past_its_deadline_learns_no_further_stage(cli, hasty_judging, monkeypatch):
    monkeypatch.setattr("rbtool.evaluation.judge.model_based.STAGES", (9, 10, 11))
    monkeypatch.setattr("rbtool.evaluation.judge.model_based.ModelEstimator._test", unconvincing)
    collected("env=pendulum collector.total_frames=1000")
    data = TrainingData.read([open_source("d")], needs_rewards=True)
    spaces = data.summary.metadata.observation_space, data.summary.metadata.action_space
    given = {"schema": Schema(), "trace": None, "gamma": 0.5, "seed": 0, "method": "model"}
    for deadline, stages in ((Deadline(0), 2), (Deadline(), 3)):
        policies = [rbtool.Policy(*spaces, [4])]
        judge = build_judge(data, data.datasets, policies, deadline=deadline, **given)
        judge.prepare()
        assert (judge.model.stages, deadline.was_reached) == (stages, stages == 2)


def test_a_budget_ends_any_run(cli):
    keys = "agent=bc agent.hidden_sizes=[8] train.steps=10000000 train.budget=1s"
    outcome = cli.ok(f"train {keys} {log()} out=r")
    assert "train.budget=1s ended the run after" in outcome.err
    assert json.loads(Path("r/run.json").read_text())["status"] == "finished"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("mode=online env=cartpole", "Use mode=offline"),
        ("train.steps=5", "agent.candidates.NAME.updates"),
        ("train.holdout=0", "needs held-out steps"),
        ("train.budget=soon", "train.budget must be a duration"),
        ("agent.candidates.clone=null", "agent.candidates.clone is kept"),
        ("agent.candidates.clone.agent=auto", "agent.candidates.clone.agent cannot be"),
        ("+agent.candidates.clone.actor_l=1", "Did you mean 'agent.candidates.clone.actor_lr'"),
        ("+agent.candidates.clone.gamma=0.5", "set agent.gamma"),
    ],
)
def test_keys_that_mean_nothing_are_refused_before_data_is_read(cli, keys, message):
    assert message in cli.refused(f"train agent=auto data=absent {keys}")


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_may_pass_data_in_memory(cli):
    plan(good=LEARNER)
    Path("script.py").write_text(
        "import rbtool\n"
        "from tests.jobs.test_auto import decisions\n"
        "schema = {'observation': ['state'], 'action': 'choice', 'reward': 'reward'}\n"
        "run = rbtool.train('agent=mine', config_dir='conf', data=decisions(), schema=schema)\n"
        "print(run.selection['winner'], run.policy([[0.0], [1.0]]))\n"
    )
    environment = child_environment() | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "script.py"], env=environment, text=True)
    assert printed == "good [0 1]\n"


@pytest.mark.campaign
@pytest.mark.parametrize("cores", [1, 2])
def test_a_candidate_that_kills_its_worker_only_fails(cli, monkeypatch, cores):
    monkeypatch.setattr("rbtool.jobs.auto.usable_cores", lambda: cores)
    cli.ok(f"train {plan(dying=own(Dying), good=LEARNER)} {log()} out=r")
    assert selection("r")["winner"] == "good"
    assert "killed by SIGKILL" in selection("r")["candidates"]["dying"]["reason"]


@pytest.mark.campaign
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_command(cli, stop):
    line = f"{sys.executable} -m rbtool train {plan(slow=own(Stuck))} {log()} out=r"
    with subprocess.Popen(line.split(), env=child_environment()) as command:
        while not (Path("stuck").exists() and Path("stuck").read_text()):
            assert command.poll() is None
            time.sleep(0.1)
        command.send_signal(stop)
    status = Path("/proc", Path("stuck").read_text(), "status")
    time.sleep(4 if stop == signal.SIGKILL else 0)
    assert not status.exists() or "zombie" in status.read_text()


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("agent.candidates.iql.expectile=0.9", r"pass \+agent.candidates.iql.expectile="),
        ("agent.hidden_sizes=[8]", r"\+agent.candidates.NAME.hidden_sizes="),
    ],
)
def test_an_option_of_a_candidate_is_pointed_to_its_place(key, advice):
    with pytest.raises(rbtool.InputError, match=advice):
        rbtool.train("agent=auto", key)
