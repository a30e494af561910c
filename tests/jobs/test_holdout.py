from pathlib import Path

import numpy as np
import pytest
import torch

import rbtool
from rbtool.sources import open_source
from rbtool.training.data import TrainingData
from tests.evaluation.support import drift_log
from tests.jobs.support import WATCHED, metrics

SIZES = "agent.hidden_sizes=[8] train.batch_size=64"


def write_log(episodes, length):
    """Each observation is its row's number. The action is 1 in all but the last fifth."""
    total, random = episodes * length, np.random.default_rng(0)
    rows = [f"{n // length},{n},{int(n < 0.8 * total)},{random.random():.3f}" for n in range(total)]
    Path("log.csv").write_text("\n".join(["episode,obs,action,reward", *rows]))


def seen(batches):
    trained_on = (batch["observation"] for batch in batches if len(batch) == 64)
    return torch.cat(list(trained_on)).unique().long()


def test_held_out_episodes_are_never_trained_on(cli, batches):
    write_log(episodes=30, length=4)
    out = cli.ok(f"train data=log.csv {WATCHED} {SIZES} train.steps=40 train.holdout=0.2 out=r").out
    episodes = (seen(batches) // 4).unique()
    assert (len(seen(batches)), len(episodes)) == (96, 24) and episodes.max() > 23
    assert "24 steps, TD error" in out
    assert float(metrics("r")[-1]["holdout_td_error"]) > 0


def test_a_logs_only_terminal_is_never_held_out():
    rows = np.arange(80)
    for last in range(3, 80, 4):
        columns = {"episode": rows // 4, "obs": rows, "action": rows % 2, "reward": rows % 3}
        data = TrainingData.read(
            [open_source(columns | {"terminated": rows == last})], needs_rewards=False
        )
        parts = data.split(0.2, "episode")
        assert parts.trained_summary.episodes.terminated.sum() == 1
        assert parts.held_out_steps in (12, 16)


def test_a_long_episode_gives_up_its_latest_stretch(cli, batches):
    write_log(episodes=1, length=100)
    options = "train.steps=60 train.holdout=0.2 agent.critic_lr=0.1 agent.polyak_rate=1"
    cli.ok(f"train data=log.csv {WATCHED} {SIZES} {options} out=r")
    assert seen(batches).tolist() == list(range(80))
    assert float(metrics("r")[-1]["holdout_action_agreement"]) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("data=log.csv train.holdout=1", "a share below 1"),
        ("data=log.csv train.holdout_by=time", "needs a share"),
        ("mode=online env=cartpole train.holdout=0.2", "train.holdout"),
    ],
)
def test_a_holdout_that_makes_no_sense_is_refused(options, cause, cli):
    write_log(episodes=2, length=9)
    assert cause in cli.refused(f"train {options} out=r")


@pytest.mark.slow
def test_a_report_says_whether_the_judged_steps_were_trained_on(cli, hasty_judging):
    rbtool.load_dataset(drift_log()).dumps("d")
    training = f"train data=d agent=bc {SIZES} train.steps=2"
    cli.ok(f"{training} out=whole")
    cli.ok(f"{training} train.holdout=0.2 out=held")
    assert "no fair test" in cli.ok(f"{training} train.holdout=0.2 init_from=whole out=late").err
    for arguments, expected in {
        "whole": ("all", True),
        "held": ("holdout", False),
        "held --part all": ("all", True),
        "late": ("holdout", True),
    }.items():
        report = cli.json(f"evaluate {arguments} --data d --gamma 0")
        assert (report["part"], report["trained_on"]) == expected
    assert "--episodes needs an environment" in cli.refused("evaluate held --data d --episodes 2")


def test_runs_with_different_rewards_need_one_schema_to_be_ranked(cli):
    write_log(episodes=30, length=4)
    for name, reward in (("a", "reward"), ("b", "-reward")):
        Path(f"{name}.yaml").write_text(f"reward: '{reward}'")
        cli.ok(f"train data=log.csv schema={name}.yaml {SIZES} train.steps=2 out={name}")
    assert "different schemas" in cli.refused("evaluate a b --data log.csv")


@pytest.mark.slow
def test_a_sweep_without_an_environment_is_ranked_on_what_it_held_out(cli, hasty_judging):
    rbtool.load_dataset(drift_log()).dumps("d")
    options = f"data=d agent=bc {SIZES} train.steps=2 train.holdout=0.2"
    assert "rbtool evaluate s" in cli.ok(f"train -m seed=0,1 {options} out=s").out
    assert "such as s/0" in cli.refused("export s p.pt2")
    report = cli.json("evaluate s --gamma 0")
    assert {(run["part"], run["estimate"]["steps"]) for run in report["runs"]} == {("holdout", 400)}
    ranked = sorted(report["runs"], key=lambda run: run["rank"])
    assert ranked[0]["estimate"]["value"] > ranked[1]["estimate"]["value"]
    assert (report["groups"][0]["n"], report["groups"][0]["measure"]) == (2, "estimate")
    assert "ranked on 400 held-out steps" in cli.ok("evaluate s --gamma 0").out
