"""Saving a policy, and loading it without its agent or data."""

import hashlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete

from rbtool import Policy
from rbtool.agents.cql import CQL
from rbtool.errors import InputError
from rbtool.models import policy_file
from rbtool.models.policy_file import POLICY_FILES, load_policy, save_policy
from rbtool.models.tensor_file import TensorFormat
from tests.agents.support import make_task, random_batch


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / POLICY_FILES["final"]
    save_policy(CQL(make_task(), hidden_sizes=[8]).policy, path, {"updates": 7})
    return path


def test_subclass_policy_loads_as_a_plain_one_with_the_same_actions(tmp_path):
    class Local(CQL):
        def penalty(self, batch, values):
            return values.candidates.mean(dim=1) - values.data

    stats = {(): (np.full(2, 1000.0), np.full(2, 0.5))}
    task = make_task(Box(999, 1001, (2,)), Box(0, 100, (1,)), stats=stats, precision="bfloat16")
    agent, batch = Local(task, hidden_sizes=[8, 8]), random_batch(task, rows=4)
    agent.update(batch)
    save_policy(agent.policy, tmp_path / POLICY_FILES["final"], {})
    observations = batch["observation"].tolist()
    loaded = load_policy(tmp_path)
    actions = loaded(observations).tolist()
    assert type(loaded) is Policy
    assert actions == agent.policy(observations).tolist()
    assert len(np.unique(actions)) == 4


def test_spaces_and_metadata_come_back(tmp_path):
    observations = spaces.Dict([("z", Box(-np.inf, np.inf, (2,))), ("a", Discrete(3))])
    policy = CQL(make_task(observations, Discrete(4, start=1))).policy
    save_policy(policy, str(tmp_path / "policy"), {"site": "Plant 2"})
    loaded = load_policy(str(tmp_path / "policy"))
    assert list(loaded.observation_space.items()) == list(observations.items())
    assert loaded.action_space == Discrete(4, start=1)
    assert loaded.metadata == {"site": "Plant 2"}


def test_reads_version_1_as_documented(tmp_path):
    tensors = {
        "encoder.mean": np.float32([10]),
        "encoder.scale": np.float32([2]),
        "layers.0.bias": np.float32([0, 0]),
        "layers.0.weight": np.float32([[1], [-1]]),
        "layers.1.bias": np.float32([0.25]),
        "layers.1.weight": np.float32([[0.5, 3]]),
    }
    box = {"type": "Box", "dtype": "float32", "shape": [1], "low": 0.0, "high": 100.0}
    architecture = {
        "type": "mlp",
        "hidden_sizes": [2],
        "activation": "relu",
        "images": [],
        "takes_mask": False,
        "output": "tanh",
    }
    header = {"format": "rbtool-policy", "version": 1, "architecture": architecture, "metadata": {}}
    text = json.dumps(header | {"observation_space": box, "action_space": box})
    content = text.encode() + b"".join(tensor.tobytes() for tensor in tensors.values())
    entries = {"rbtool": text, "sha256": hashlib.sha256(content).hexdigest()}
    safetensors.numpy.save_file(tensors, tmp_path / "policy", entries)
    assert load_policy(tmp_path / "policy")([12.0]) == pytest.approx([50 + 50 * np.tanh(0.75)])


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-4],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b'high\\": 1.0', b'high\\": 2.0'),
        lambda content: safetensors.numpy.save({"weight": np.zeros(1)}),
    ],
    ids=["empty", "shortened", "weight changed", "bound changed", "foreign"],
)
def test_damaged_file_is_named(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(InputError, match="safetensors is damaged"):
        load_policy(saved)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no policy at .*policy-final"):
        load_policy(tmp_path)


def test_newer_version_is_refused(saved, monkeypatch):
    policy = load_policy(saved)
    with monkeypatch.context() as patch:
        patch.setattr(policy_file, "POLICY", TensorFormat("policy", 99))
        save_policy(policy, saved, {})
    with pytest.raises(InputError, match=r"safetensors .* version 99"):
        load_policy(saved)


def test_failed_save_keeps_the_old_file(saved, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    policy = load_policy(saved)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        save_policy(policy, saved, {"updates": 8})
    assert load_policy(saved).metadata == {"updates": 7}
    assert list(saved.parent.iterdir()) == [saved]


def test_metadata_must_be_strict_json(saved):
    with pytest.raises(InputError, match="strict JSON"):
        save_policy(load_policy(saved), saved, {"return": float("nan")})


LOAD_ACT_AND_LEARN = """
import sys, torch, rbtool
from rbtool.models.networks import MLP
from rbtool.models.optimizers import Adam

policy = rbtool.load_policy(sys.argv[1])
policy(policy.observation_space.sample())
network = MLP([1, 2, 1])
Adam(network.flat, 0.1).minimise(network(torch.ones(1, 1)).sum())
assert not {"tensordict", "torch._dynamo"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_a_new_process_uses_models_without_the_imports_that_take_seconds(saved):
    subprocess.run([sys.executable, "-c", LOAD_ACT_AND_LEARN, saved], check=True)
