"""Checkpoints, of an offline and of an online run."""

from pathlib import Path
from typing import Any

import rbtool
from scripts.fuzzing.cases import Case
from scripts.fuzzing.samples import MODES, going_on, train, trained_run
from scripts.fuzzing.targets.policies import change_tensor_file

_WEIGHTS: dict[Path, list[Any]] = {}
"""The weights that each sample ends with when it is resumed unchanged, which is done first."""


def samples(folder: Path) -> list[Path]:
    return [trained_run(folder, mode) for mode in MODES]


def change(case: Case) -> None:
    change_tensor_file(case, case.folder / "checkpoint.safetensors")


def use(case: Case) -> None:
    with case.using("init_from"):
        train(case.sample.name, init_from=case.folder, out=case.folder.with_name("new"))
    with case.using("resume"), going_on():
        policy = rbtool.train("train.steps=4", resume=case.folder).policy
        if case.is_content_known:
            weights = [tensor.tolist() for tensor in policy.state_dict().values()]
            case.require(weights == _WEIGHTS.setdefault(case.sample, weights), "Other weights.")
