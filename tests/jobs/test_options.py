"""Datasets, presets, loggers and a user's own classes, from the config."""

import sys
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

import rbtool
from rbtool.training.loggers import draw_curves
from tests.helpers import write_d3rlpy_v1
from tests.jobs.support import SMALL, WATCHED, collected, metrics


@pytest.fixture
def data(cli):
    collected("collector.total_frames=90")


@pytest.mark.parametrize(("weights", "from_file"), [("null", 1), ("[1,3]", 12)])
def test_a_list_of_datasets_shares_each_batch(cli, data, batches, weights, from_file):
    write_d3rlpy_v1("a.h5", rewards=torch.full([6], 7.0).numpy())
    options = f"train.data_weights={weights} sampler=prioritized train.steps=3"
    cli.ok(f"train data=[d,a.h5] {SMALL} {WATCHED} {options} out=r")
    assert [(batch["next", "reward"] == 7).sum() for batch in batches] == [from_file] * 3
    assert batches[-1]["priority_weight"].min() < 1
    rows = torch.cat([rbtool.load_dataset(path)["observation"] for path in ("d", "a.h5")])
    encoder = rbtool.load_policy("r").encoder
    torch.testing.assert_close(encoder.mean, rows.mean(0))
    torch.testing.assert_close(encoder.scale, rows.std(0, correction=0))


def test_datasets_of_different_tasks_are_refused(cli, data):
    cli.ok("collect env=pendulum collector.total_frames=9 out=p")
    assert "CartPole-v1 and from Pendulum-v1" in cli.refused("train --data d --data p")
    assert "differ in" in cli.refused("train data=[d,p] env=none")
    assert "lists 1 for 2" in cli.refused("train data=[d,d] train.data_weights=[1]")
    assert "several datasets" in cli.refused("train data=d train.data_weights=[2]")
    assert "eval_episodes is unused" in cli.ok(f"train data=d env=none {SMALL} train.steps=1").err
    assert "sets nothing for agent=dqn" in cli.refused("train data=d agent=dqn preset=narrow_data")
    assert "agent.gamma" in cli.refused("train data=d agent=bc buffer.n_step=2")
    assert "agent=iql" in cli.refused("train data=d agent.expectile=0.8")


@pytest.mark.slow
def test_presets(cli):
    def composed(agent):
        return yaml.safe_load(cli.ok(f"train preset=d4rl_locomotion {agent} --cfg job").out)

    assert composed("agent=calql")["agent"]["conservative_weight"] == 10
    assert composed("agent.conservative_weight=5")["agent"]["conservative_weight"] == 5
    assert composed("agent=rebrac")["train"]["batch_size"] == 1024

    collected("env=pendulum collector.total_frames=400")
    for agent in ("cql", "calql", "td3_bc", "rebrac", "bc", "sac", "awac", "edac", "iql"):
        line = f"train data=d preset=d4rl_locomotion agent={agent} {SMALL} train.steps=2"
        cli.ok(f"{line} env=none train.eval_every=0 out={agent}")
    settings = yaml.safe_load(Path("iql/config.yaml").read_text())["agent"]
    returns = cli.json("inspect-buffer d")["return"]
    assert settings["reward_scale"] * (returns["max"] - returns["min"]) == pytest.approx(1000)
    assert settings["actor_decay_steps"] == 2


def test_an_own_penalty_is_exact_and_its_policy_needs_no_class(cli, monkeypatch):
    collected("env=pendulum collector.total_frames=50")
    cli.ok(f"train data=d out=r {SMALL} train.steps=1 agent._target_=tests.jobs.support.MeanGap")
    assert "penalty_gradient: exact" in Path("r/config.yaml").read_text()
    assert "never imported" in cli.refused("train init_from=r")
    monkeypatch.setitem(sys.modules, "tests.jobs.support", None)
    cli.ok("evaluate r --episodes 1")


def test_an_own_logger_runs_beside_the_csv_and_the_picture(cli, data, monkeypatch):
    line = f"train data=d out=r {SMALL} train.steps=2 train.log_every=1"
    own = "logger._target_=tests.jobs.support.Notes +logger.name=notes.txt"
    assert "not a logger" in cli.refused(f"{line} logger._target_=builtins.object")
    cli.ok(line)
    monkeypatch.setattr("rbtool.training.run.draw_curves", draw_curves)
    cli.ok(f"{line} {own} overwrite=true")
    assert Path("r/notes.txt").read_text().split() == ["1", "2", "closed"]
    assert len(metrics("r")) == 2
    assert Image.open("r/curves.png").format == "PNG"


@pytest.mark.slow
def test_tensorboard(cli, data):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    cli.ok(f"train data=d out=r {SMALL} train.steps=2 train.log_every=1 logger=tensorboard")
    events = reader.EventAccumulator("r/tensorboard").Reload().Scalars("q")
    assert [event.value for event in events] == pytest.approx(
        [float(row["q"]) for row in metrics("r")], rel=1e-4
    )


def test_reference_scores_travel_from_the_data_to_the_evaluation(cli):
    scores = "env.ref_min_score=1 env.ref_max_score=5"
    cli.ok(f"collect env.id=Counter-v0 {scores} collector.total_frames=30 out=d")
    cli.ok(f"train data=d out=r {SMALL} train.steps=1")
    assert metrics("r")[0]["eval_normalized_return"] == "50"
    assert cli.json("evaluate r")["normalized_return"]["mean"] == 50
    assert "ref_max_score" in cli.refused("train data=d env.ref_min_score=1")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["episode.gif", "episode.mp4"])
def test_video(cli, data, file):
    pytest.importorskip("pygame")
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    cli.ok(f"train data=d out=r {SMALL} train.steps=1 agent.history=2")
    steps = cli.json(f"evaluate r --episodes 1 --video {file}")["return"]["mean"]
    assert ffmpeg.count_frames_and_secs(file)[1] == pytest.approx(steps / 50, abs=0.05)
    assert "already exists" in cli.refused(f"evaluate r --video {file}")


@pytest.mark.slow
def test_pong_trains_from_bytes(cli, batches):
    pytest.importorskip("ale_py")
    collected("env=pong collector.total_frames=100")
    cli.ok(f"train data=d {SMALL} {WATCHED} buffer.frame_stack=4 train.steps=1 out=r")
    assert batches[0]["observation"].dtype == torch.uint8
    assert rbtool.load_policy("r").vision[0].weight.shape == (32, 4, 8, 8)
