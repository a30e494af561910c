"""Resuming runs whose data is read through a schema."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import rbtool
from rbtool.training import checkpoint
from tests.jobs.support import SMALL

ROWS = np.arange(30)
LOG = pd.DataFrame({"obs": ROWS + 0.5, "action": ROWS % 2, "reward": ROWS % 3})
BY_ROW = {"time": {"every": "row"}}
UNEVEN = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.cumsum(7 ** (ROWS % 3)), "min")


def train(frame, schema):
    frame.to_csv("log.csv", sep=";", index=False)
    rbtool.train(
        *SMALL.split(), "agent=bc", "train.steps=2", data="log.csv", schema=schema, out="r"
    )


def saved_schema():
    return yaml.safe_load(Path("r/config.yaml").read_text())["schema"]


def as_first_release_saved_it(monkeypatch):
    """Give the run a checkpoint of version 1, and no schema."""
    saved = checkpoint.Checkpoint.load(Path("r"))
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "CHECKPOINT", replace(checkpoint.CHECKPOINT, version=1))
        saved.save()
    config = Path("r/config.yaml")
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"schema": None}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frame", "schema"),
    [
        (LOG.assign(ts=pd.bdate_range("2024-01-01", periods=30)), BY_ROW),
        (LOG.assign(ts=UNEVEN, obs=["1.234", "987"] * 15), BY_ROW | {"decimal": "."}),
        (LOG.assign(global_step=ROWS[::-1]), {"ignore": ["global_step"]}),
    ],
)
def test_a_run_of_the_first_release_keeps_its_reading_of_a_log(cli, monkeypatch, frame, schema):
    train(frame, schema)
    as_first_release_saved_it(monkeypatch)
    frame.assign(reward=1).to_csv("changed.csv", sep=";", index=False)
    cli.refused("train --resume r train.steps=4 data=changed.csv")
    assert saved_schema() is None
    cli.ok("train --resume r train.steps=4")
    assert saved_schema() == schema
    cli.ok("train --resume r train.steps=6")


def test_a_resumed_run_takes_another_schema_only_if_the_steps_stay(cli):
    train(LOG, {"ends": "truncated"})
    Path("same.yaml").write_text("reward: reward")
    Path("other.yaml").write_text("reward: 2 * reward")
    assert "not the data" in cli.refused("train --resume r train.steps=4 schema=other.yaml")
    cli.ok("train --resume r train.steps=4 schema=same.yaml")
    assert saved_schema() == {"reward": "reward"}
    rbtool.train("train.steps=6", resume="r", schema={"decimal": "."})
    assert saved_schema() == {"decimal": "."}


def test_a_resumed_run_cannot_change_its_bounds(cli):
    train(LOG, {"action": {"low": 0, "high": 1}})
    Path("wider.yaml").write_text("action: {low: 0, high: 5}")
    assert "action" in cli.refused("train --resume r train.steps=4 schema=wider.yaml")
