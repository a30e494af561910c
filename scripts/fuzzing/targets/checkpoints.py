"""Checkpoints, of an offline and of an online run."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from rbtool.config.compose import ConfigRequest, resolve
from rbtool.config.schemas import TrainConfig
from rbtool.jobs.train import run_train
from rbtool.training.checkpoint import CHECKPOINT_FILE
from scripts.fuzzing.cases import Case
from scripts.fuzzing.targets.policies import change_tensor_file
from scripts.fuzzing.training import MODES, going_on, trained_run

_WEIGHTS: dict[Path, list[Any]] = {}
"""What each sample gives when it is resumed unchanged, which comes first."""


def samples(folder: Path) -> list[Path]:
    return [trained_run(folder, mode) for mode in MODES]


def change(case: Case) -> None:
    change_tensor_file(case, case.folder / CHECKPOINT_FILE)


def use(case: Case) -> None:
    config, new = _config(case.sample), str(case.folder.with_name("new"))
    with mock.patch("rbtool.training.keeping.draw_curves"):
        with case.using("init_from"), going_on():
            started = config.with_keys({"init_from": str(case.folder), "out": new})
            run_train(replace(started, resuming=False))
        with case.using("resume"), going_on():
            policy = run_train(config.with_keys({"out": str(case.folder)})).policy
            if case.is_content_known:
                weights = [tensor.tolist() for tensor in policy.state_dict().values()]
                case.require(weights == _WEIGHTS.setdefault(case.sample, weights), "Other weights.")


@cache
def _config(run: Path) -> TrainConfig:
    """Composed once, since that takes longer than the updates."""
    return resolve(ConfigRequest(TrainConfig, ["train.steps=4"], resume=run))
