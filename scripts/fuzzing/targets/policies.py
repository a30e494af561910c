"""Policy files."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

import rbtool
from rbtool.evaluation.export import interface
from rbtool.models.policy_file import POLICY_FILES, save_policy
from scripts.fuzzing import forgeries
from scripts.fuzzing.cases import Case
from scripts.fuzzing.changes import change_array, change_file, change_value
from scripts.fuzzing.samples import trained_run

_FILE = POLICY_FILES["final"]
_NESTED = spaces.Dict(
    a=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
    b=spaces.MultiDiscrete([2, 3]),
    c=spaces.Box(np.array([0, -np.inf]), np.array([1, np.inf]), dtype=np.float64),
)
_SPACES = {
    "nested": (_NESTED, spaces.Box(-2, 2, (2,))),
    "image": (spaces.Box(0, 255, (1, 36, 36), np.uint8), spaces.Discrete(3)),
}


def samples(folder: Path) -> list[Path]:
    for name in ("trained", *_SPACES):
        (folder / name).mkdir(parents=True)
    shutil.copy(trained_run(folder, "offline") / _FILE, folder / "trained")
    for name, (observations, actions) in _SPACES.items():
        policy = rbtool.Policy(observations, actions, [4])
        for weights in policy.parameters():
            weights.normal_(generator=torch.Generator().manual_seed(0))
        save_policy(policy, folder / name / _FILE, {})
    return [folder / name for name in ("trained", *_SPACES)]


def change(case: Case) -> None:
    change_tensor_file(case, case.folder / _FILE)


def change_tensor_file(case: Case, path: Path) -> None:
    random = case.random
    kind = random.choice(["bytes", "tensor", "value", "value", "value"])
    if kind == "bytes":
        case.changed(change_file(path, random), is_content_known=True)
        return
    header, tensors = forgeries.read_tensor_file(path)
    if kind == "value":
        description = change_value(header, random)
    elif random.randrange(8):
        name = random.choice(list(tensors))
        tensors[name], description = change_array(tensors[name], random)
        description = f"{name} {description}"
    else:
        del tensors[name := random.choice(list(tensors))]
        description = f"{name} is deleted"
    forgeries.write_tensor_file(path, header, tensors)
    case.changed(description, is_content_known=description.startswith("metadata"))


def use(case: Case) -> None:
    with case.using("act"):
        policy, sound = rbtool.load_policy(case.folder), rbtool.load_policy(case.sample)
        (space := copy.deepcopy(sound.observation_space)).seed(0)
        action = policy(observation := space.sample())
        json.dumps(interface(policy))
        if case.is_content_known:
            case.require(np.array_equal(action, sound(observation)), "The action differs.")
    if case.sample.name == "trained":
        with case.using("evaluate"):
            json.dumps(rbtool.evaluate([case.folder, case.sample], episodes=1))
