"""The readers' checks refuse nothing that rbtool writes, nor the keys that a later release adds."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rbtool
from rbtool import InputError, LazyTensorStorage, ListStorage, ReplayBuffer, ReplayBufferEnsemble
from rbtool.agents.bc import BC
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.data.metadata import Metadata
from rbtool.models.policy_file import save_policy
from scripts.fuzzing.samples import make_metadata, make_steps
from tests.fuzzing.test_refusals import forge, forge_tensor_file
from tests.helpers import QUICK_TRAINING


def filled(**options):
    buffer = ReplayBuffer(**{"storage": LazyTensorStorage(20)} | options)
    buffer.extend(steps_to_tensordict(make_steps(0, 12)))
    return buffer


def small_policy():
    policy = rbtool.Policy(spaces.Box(0, 1, (2,)), spaces.Discrete(2), [4])
    policy.layers[1].bias[1] = 0.5
    return policy


def test_numpy_numbers_come_back_as_options_and_metadata(tmp_path):
    member = filled()
    member.batch_size = np.int64(3)
    member.reserve_episode_ids(np.int64(5))
    member.metadata = Metadata(action_labels=[7, 8], reference_scores=np.float32([0, 2]))
    ReplayBufferEnsemble(member, num_buffer_sampled=np.int64(2)).dumps(tmp_path)
    ensemble = ReplayBufferEnsemble.load(tmp_path)
    (member,) = ensemble.members
    assert (ensemble.sampler.num_buffer_sampled, member.batch_size) == (2, 3)
    assert member.reserve_episode_ids(1) == 7
    assert member.metadata == Metadata(action_labels=["7", "8"], reference_scores=[0.0, 2.0])


def test_hashes_as_episode_ids_survive_saving_twice(tmp_path):
    steps = make_steps(0, 12)
    steps["collector", "traj_ids"] += 2**63 - 2
    (buffer := ReplayBuffer(storage=LazyTensorStorage())).extend(steps_to_tensordict(steps))
    buffer.dumps(tmp_path)
    ReplayBuffer.load(tmp_path).dumps(tmp_path)
    assert ReplayBuffer.load(tmp_path)[11]["collector", "traj_ids"].item() == 2**63 - 1


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("items", [[2**70, -(2**70)], [{"a": 2**70}, {"a": 2**71}]])
def test_integers_too_wide_for_numpy_come_back(tmp_path, storage, items):
    (buffer := ReplayBuffer(storage=storage())).extend(items)
    buffer.dumps(tmp_path)
    assert [ReplayBuffer.load(tmp_path)[row] for row in range(2)] == items


def test_keys_that_would_share_a_column_are_refused():
    with pytest.raises(InputError, match=r"keys \[1, '1'\] are the same as text"):
        ReplayBuffer(storage=LazyTensorStorage()).add({1: 0.0, "1": 1.0})


class Counting(rbtool.RandomSampler):
    def state_dict(self):
        return super().state_dict() | {"rows.count": torch.zeros(3)}


@pytest.mark.parametrize(
    ("options", "metadata", "message"),
    [
        ({"n_step": 10**6}, {}, "n_step must be a whole number from 1 to 100,000"),
        ({"sampler": Counting()}, {}, "rows.count must be a value for each of 12"),
        ({}, {"reference_scores": [1, 1]}, "must be two different finite numbers"),
        ({}, {"provenance": ["mine"]}, "provenance.0 must be a set of keys, not 'mine'"),
        ({}, {"action_space": spaces.MultiBinary(25_000_001)}, "more than 25,000,000 values"),
    ],
)
def test_what_would_not_open_is_not_saved(tmp_path, options, metadata, message):
    filled().dumps(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    buffer = filled(**options)
    buffer.metadata = Metadata(**metadata)
    with pytest.raises(InputError, match=f"cannot be saved: .*{re.escape(message)}"):
        buffer.dumps(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_fields_that_overlap_are_not_saved(tmp_path):
    rows = dict.fromkeys([("a",), ("a", "b")], np.ones(1))
    with FolderWriter(tmp_path) as writer, pytest.raises(InputError, match=r"saved: .* overlap"):
        writer.commit([rows], metadata=Metadata())


def test_a_policy_that_would_not_open_is_not_saved(tmp_path):
    policy = small_policy()
    with pytest.raises(InputError, match=r"cannot be saved: metadata\.env must be a set of keys"):
        save_policy(policy, tmp_path / "p", {"env": "CartPole-v1"})
    policy.layers[0].bias[0] = np.nan
    with pytest.raises(InputError, match=r"cannot be saved: layers\.0\.bias is not all finite"):
        save_policy(policy, tmp_path / "p", {})
    assert not any(tmp_path.iterdir())


def test_a_policy_in_float64_comes_back(tmp_path):
    save_policy(small_policy().double(), tmp_path / "p", {})
    assert rbtool.load_policy(tmp_path / "p").outputs([0, 0]).tolist() == [[0, 0.5]]


class Horizons(BC):
    def __init__(self, task, hidden_sizes=(4,), gamma=(0.9, 0.99)):
        super().__init__(task, hidden_sizes=hidden_sizes)


@pytest.mark.slow
def test_an_agent_whose_gamma_is_no_number_saves_a_policy_that_opens(cli, monkeypatch):
    monkeypatch.setattr("rbtool.training.run.draw_curves", lambda *_: None)
    filled().dumps("d")
    own = f"agent=bc agent._target_={__name__}.Horizons ~agent.actor_lr"
    cli.ok(f"train data=d out=r {QUICK_TRAINING} {own}")
    assert rbtool.load_policy("r").metadata["gamma"] is None


def test_a_manifest_with_later_keys_opens(tmp_path):
    buffer = filled(sampler=rbtool.PrioritizedSampler())
    buffer.metadata = make_metadata()
    buffer.dumps(tmp_path)
    for parent in (
        *("", "columns.0.", "columns.0.data.", "metadata.", "metadata.env."),
        *("metadata.action_space.", "buffer.", "buffer.parts.sampler."),
        *("buffer.parts.sampler.state.", "buffer.parts.storage.state."),
        *("buffer.parts.storage.options.", "buffer.parts.storage.state.tree."),
    ):
        forge(tmp_path, f"{parent}later", 1)
    loaded = ReplayBuffer.load(tmp_path)
    assert (loaded[:] == buffer[:]).all()
    assert loaded.metadata == buffer.metadata


@pytest.mark.slow
def test_a_run_with_later_keys_goes_on(cli, monkeypatch):
    monkeypatch.setattr("rbtool.training.run.draw_curves", lambda *_: None)
    (buffer := filled()).metadata = make_metadata()
    buffer.dumps("d")
    cli.ok(f"train data=d out=r {QUICK_TRAINING}")
    for parent in ("", "problem.", "facts.", "state.", "state.loop.", "state.samplers.0.sampler."):
        forge_tensor_file(Path("r/checkpoint.safetensors"), f"{parent}later", 1)
    for parent in ("", "metadata.", "action_space."):
        forge_tensor_file(Path("r/policy-final.safetensors"), f"{parent}later", 1)
    assert rbtool.load_policy("r").metadata["later"] == 1
    cli.ok("train --resume r train.steps=4")
    assert rbtool.load_policy("r").metadata["updates"] == 4


def test_a_later_kind_of_network_asks_for_an_upgrade(tmp_path):
    save_policy(small_policy(), tmp_path / "p", {})
    forge_tensor_file(tmp_path / "p", "architecture", {"type": "transformer"})
    with pytest.raises(InputError, match="Upgrade rbtool"):
        rbtool.load_policy(tmp_path / "p")
