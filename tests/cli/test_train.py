import json
import re
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
import yaml

import rbtool
from rbtool import load_policy
from rbtool.data.metadata import EnvRecipe
from tests.helpers import QUICK_TRAINING, Counter, write_d3rlpy_v1
from tests.jobs.support import collected, metrics, weights

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.fixture
def data(cli):
    collected("collector.total_frames=200")


@pytest.mark.parametrize(
    "env", ["env=cartpole", "env=pendulum", "env.id=FrozenLake-v1", "env.id=Blackjack-v1"]
)
def test_collect_train_evaluate(cli, env):
    frames = 3000 if "FrozenLake" in env else 200  # It seldom rewards.
    cli.ok(f"collect {env} collector.total_frames={frames} out=d")
    assert (
        "Final policy's return"
        in cli.ok(f"train data=d out=r {QUICK_TRAINING} train.eval_every=50").out
    )
    (row,) = metrics("r")
    assert row["step"] == "3"
    assert {"td_loss", "penalty", "q", "eval_return"} <= set(row)

    report = cli.json("evaluate r --episodes 3")
    policy, returns = load_policy("r"), [0.0] * 3
    with gymnasium.make(report["env"]["id"]) as environment:
        for seed in range(3):
            (observation, _), ends = environment.reset(seed=seed), ()
            while not any(ends):
                observation, reward, *ends, _ = environment.step(policy(observation))
                returns[seed] += float(reward)
    assert (report["episodes"], report["updates"]) == (3, 3)
    assert report["return"]["mean"] == pytest.approx(np.mean(returns))


def test_training_and_evaluate_use_different_seeds(cli, monkeypatch):
    collected("env.id=Counter-v0 collector.total_frames=30")
    seeds, reset = [], Counter.reset
    monkeypatch.setattr(Counter, "reset", lambda env, seed, **_: seeds.append(seed) or reset(env))
    cli.ok(f"train data=d out=r {QUICK_TRAINING} train.eval_every=2 train.eval_episodes=2")
    cli.ok("evaluate r --episodes 2")
    assert seeds == [10_000, 10_001, 10_000, 10_001, 0, 1]
    assert [row["step"] for row in metrics("r")] == ["2", "3"]


def test_the_saved_config_is_resolved_and_gives_the_same_weights(cli, data):
    cli.ok(f"train data=d out=a seed=4 {QUICK_TRAINING}")
    assert yaml.safe_load(Path("a/config.yaml").read_text())["agent"]["critic_lr"] > 0
    cli.ok("train --config-dir a --config-name config out=b")
    cli.ok(f"train data=d out=c seed=4 {QUICK_TRAINING} storage=memmap train.eval_every=0")
    cli.ok(f"train data=d out=e seed=5 {QUICK_TRAINING}")
    assert [torch.equal(weights("a"), weights(run)) for run in "bce"] == [True, True, False]


def test_a_run_is_replaced_only_when_asked_and_only_for_good_input(cli, data):
    cli.ok(f"train data=d out=r {QUICK_TRAINING}")
    before = weights("r")
    assert "overwrite=true" in cli.refused("train data=d out=r")
    assert "agent.gamma" in cli.refused("train data=d out=r overwrite=true agent.gamma=2")
    assert "left as it is" in cli.refused("train data=d out=d overwrite=true")
    assert torch.equal(weights("r"), before)
    cli.ok(f"train data=d out=r {QUICK_TRAINING} seed=1 overwrite=true")
    assert not torch.equal(weights("r"), before)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"rewards": np.float32([0, 0, 0, 0, np.nan, 0])}, "", "'next.reward' holds NaN.* row 4"),
        ({}, "env=pendulum", r"does not fit Pendulum-v1.*shape \[4\]"),
        ({"actions": np.arange(6)}, "env=cartpole", r"0 to 5, outside Discrete\(2\)"),
        ({"actions": np.full(6, 0.5), "discrete_action": False}, "env=cartpole", "fractions"),
        (
            {
                "observations": np.zeros((6, 3)),
                "actions": np.full((6, 1), 2.5),
                "discrete_action": 0,
            },
            "env=pendulum",
            "2.5 to 2.5, outside",
        ),
        ({}, "train.eval_every=10", "needs an environment"),
    ],
)
def test_data_that_cannot_be_used(cli, changes, options, message):
    write_d3rlpy_v1("a.h5", **changes)
    assert re.search(message, cli.refused(f"train data=a.h5 {options}"))


def test_damaged_data_is_refused_by_name(cli, data):
    assert "does not fit Acrobot-v1" in cli.refused("train data=d env.id=Acrobot-v1")
    column = Path("d/g1-c0.npy")
    content = bytearray(column.read_bytes())
    content[-4] ^= 1
    column.write_bytes(content)
    assert "g1-c0.npy is damaged" in cli.refused("train data=d")
    assert cli.run("inspect-buffer d --strict").code == 1
    cut = write_d3rlpy_v1(Path("cut.h5"))
    cut.write_bytes(cut.read_bytes()[:1000])
    assert "cut.h5 is a damaged" in cli.refused("train data=cut.h5")


def test_without_an_environment_the_inferred_space_is_reported(cli):
    write_d3rlpy_v1("a.h5")
    assert "Discrete(2) was inferred" in cli.ok(f"train data=a.h5 out=r {QUICK_TRAINING}").err
    assert "--env" in cli.refused("evaluate r")
    assert "does not fit" in cli.refused("evaluate r --env Pendulum-v1")
    assert cli.json("evaluate r --env CartPole-v1")["episodes"] == 20


def test_the_recorded_space_decides_and_unseen_actions_are_reported(cli):
    collected("env.id=FrozenLake-v1 collector.total_frames=100")
    buffer = rbtool.ReplayBuffer.load("d")
    buffer[:] = buffer[:].set("action", buffer["action"] % 2)
    buffer.dumps("d")
    assert (
        "never takes the actions 2, 3"
        in cli.ok(f"train data=d out=r env=none agent=bc {QUICK_TRAINING}").err
    )
    assert load_policy("r").action_space.n == 4


def test_an_id_in_the_data_is_never_imported(cli, data):
    Path("trap.py").write_text("raise SystemExit('imported')")
    buffer = rbtool.ReplayBuffer.load("d")
    buffer.metadata.env = EnvRecipe("trap:Env-v0")
    buffer.dumps("d")
    assert "without an environment" in cli.ok(f"train data=d out=r {QUICK_TRAINING}").err


class Stopping(rbtool.CQL):
    def __init__(self, task, *, diverge: bool = False, **options):
        super().__init__(task, **options)
        self.diverge = diverge

    def update(self, batch):
        metrics = super().update(batch)
        if self.diverge:
            return metrics | {"q": torch.tensor(torch.nan)}
        if self.updates == 2:
            signal.raise_signal(signal.SIGINT)
        return metrics


@pytest.fixture
def stopping(monkeypatch):
    monkeypatch.setattr(rbtool, "Stopping", Stopping, raising=False)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield f"train data=d out=r {QUICK_TRAINING} agent._target_=rbtool.Stopping"
    signal.signal(signal.SIGINT, handler)


def test_ctrl_c_finishes_the_update_and_saves_the_policy(cli, data, stopping):
    assert cli.run(stopping).code == 130
    assert load_policy("r").metadata["updates"] == 2


def test_divergence_fails_and_saves_no_policy(cli, data, stopping):
    outcome = cli.run(f"{stopping} +agent.diverge=true")
    assert (outcome.code, "diverged" in outcome.err) == (1, True)
    assert not Path("r/policy-final.safetensors").exists()


@pytest.mark.campaign
@pytest.mark.learning
@pytest.mark.parametrize(
    ("name", "steps", "target"), [("cartpole", 6000, 400), ("pendulum", 5000, -160)]
)
def test_cql_beats_the_published_data(cli, datasets, name, steps, target):
    file = datasets / "d3rlpy" / f"{name}_v1.1.0.h5"
    cli.ok(f"train --data '{file}' env={name} train.steps={steps} out=r")
    assert cli.json("evaluate r")["return"]["mean"] >= target


def test_a_failed_run_leaves_the_one_it_was_to_replace(cli, data, stopping):
    cli.ok(f"train data=d out=r {QUICK_TRAINING}")
    before = {path.name: path.read_bytes() for path in Path("r").iterdir()}
    assert cli.run(f"{stopping} +agent.diverge=true overwrite=true").code == 1
    assert {
        path.name: path.read_bytes() for path in Path("r").iterdir() if path.is_file()
    } == before
    assert cli.run(f"{stopping} overwrite=true").code == 130
    assert Path("r/policy-final.safetensors").read_bytes() == before["policy-final.safetensors"]
    assert cli.json("evaluate r/new.partial")["finished"] is False
    cli.ok("train --resume r/new.partial --trust train.steps=4")
    assert json.loads(Path("r/run.json").read_text())["updates"] == 4
    assert not any(path.is_dir() for path in Path("r").iterdir())


def test_an_environment_that_fails_in_an_evaluation_costs_no_training(cli):
    collected("env.id=Counter-v0 collector.total_frames=30")
    outcome = cli.run(
        f"train data=d out=r {QUICK_TRAINING} env.kwargs.fail_at=1 train.eval_every=2"
    )
    assert (outcome.code, "on fire. The policy is saved" in outcome.err) == (1, True)
    assert load_policy("r").metadata["updates"] == 2


def test_naming_the_datas_environment_keeps_its_kwargs(cli):
    collected("env.id=Counter env.kwargs.length=7 collector.total_frames=30")
    cli.ok(f"train data=d out=r env.id=Counter-v0 {QUICK_TRAINING}")
    assert cli.json("evaluate r")["return"]["mean"] == 7


class Plain:
    def __init__(self, task):
        self.policy = torch.nn.Identity()

    def update(self, batch):
        return {}


def test_an_agent_whose_policy_does_not_fit_is_refused_before_training(cli, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_agents", SimpleNamespace(Plain=Plain))
    assert "must return the scores" in cli.refused("train data=d agent._target_=own_agents.Plain")
    assert "batch_size" in cli.refused("train data=d train.batch_size=1000000000000")
