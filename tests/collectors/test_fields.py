from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rbtool import Collector, InputError, ReplayBuffer
from rbtool.transforms import StepCounter
from tests.collectors.support import Chatty, Growing, collect, episodes, tensor_buffer, vector
from tests.helpers import Counter

SOURCES = {"one": (Chatty, 1), "several": (Chatty, 2)} | {
    mode.value: (vector(mode, Chatty), 1) for mode in AutoresetMode
}


@pytest.mark.parametrize("batch", [1, 12])
@pytest.mark.parametrize("source", SOURCES)
def test_info_is_stored_at_the_root_and_under_next(source, batch):
    env, num_envs = SOURCES[source]
    steps = collect(env, 12, batch=batch, num_envs=num_envs, info_keys=["note", "cost"])
    assert len(episodes(steps)) == 4
    for episode in episodes(steps):
        assert episode["note"] == ["start", "step 1", "step 2"]
        assert episode["next", "note"] == ["step 1", "step 2", "step 3"]
        assert episode["cost"].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_a_whole_number_at_the_reset_does_not_round_later_values():
    steps = collect(Chatty, 4, info_keys=["share"])
    assert steps["share"].tolist() == [1, 0.25, 0.5, 1]


def test_a_key_that_only_some_steps_have_needs_a_default():
    assert collect(Chatty, 3, info_keys={"won": False})["next", "won"].tolist() == [0, 0, 1]
    with pytest.raises(InputError, match="give a default"):
        collect(Chatty, 3, info_keys=["won"])
    with pytest.raises(InputError, match="was int64"):
        collect(Chatty, 3, info_keys={"share": 0})


class Telling(Counter):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def step(self, action):
        return *super().step(action)[:4], {"value": self.value, "nested": {"value": self.value}}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_s_info_is_not_cast_to_its_first_member_s_dtype(mode):
    env = SyncVectorEnv([partial(Telling, 1), partial(Telling, 1.5)], autoreset_mode=mode)
    after = collect(env, 6, info_keys=["value", ("nested", "value")])["next"]
    assert after["value"].tolist() == after["nested", "value"].tolist() == [1, 1.5] * 3


def test_the_advice_for_a_dict_in_the_info_works():
    with pytest.raises(InputError, match=r"info_keys=\{'nested': \{'value': 0.0\}\}"):
        collect(Telling(2), 1, info_keys={"nested": 0.0})
    for keys in ({"nested": {"value": 0.0}}, {("nested", "value"): 0.0}):
        assert collect(Telling(2), 1, info_keys=keys)["next", "nested", "value"] == 2


def test_the_advice_for_changing_shapes_with_a_transform_works():
    options = {"frames_per_batch": 4, "transform": StepCounter()}
    with pytest.raises(InputError, match="declare the space a Sequence"):
        Collector(Growing(False), replay_buffer=ReplayBuffer(), **options).next()
    Collector(Growing(True), replay_buffer=ReplayBuffer(), **options).next()


class Everything(gymnasium.Env):
    action_space = observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (4, 4, 3), np.uint8),
        text=spaces.Text(5),
        _private=spaces.MultiDiscrete([2, 3], start=[5, -1]),
    )

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return action, 0.0, False, False, {}


@pytest.mark.parametrize("use_buffers", [True, False])
@pytest.mark.parametrize("num_envs", [1, 2])
@pytest.mark.parametrize("policy", [None, lambda observation: observation])
def test_text_and_images_are_kept_as_they_are(policy, num_envs, use_buffers):
    steps = collect(Everything, 6, policy, num_envs=num_envs, use_buffers=use_buffers)
    assert steps["next", "observation", "text"] == steps["action", "text"]
    assert steps["observation", "image"].dtype == torch.uint8
    assert steps["observation", "_private"][:, 0].min() >= 5


def test_a_function_may_return_extras_beside_the_action():
    steps = collect(Chatty, 3, lambda x: {"action": 1, "value": x * 2, "mood": "calm"})
    assert (steps["value"].flatten().tolist(), steps["mood"]) == ([0, 2, 4], ["calm"] * 3)


@pytest.mark.parametrize("num_envs", [1, 2])
@pytest.mark.parametrize("declared", [True, False])
def test_changing_shapes_go_into_a_list_storage(declared, num_envs, tmp_path):
    def policy(rows):
        return torch.as_tensor(rows[..., 0, 0] == 2).long()

    buffer = ReplayBuffer()
    options = {"frames_per_batch": 4, "total_frames": 12, "num_envs": num_envs}
    list(Collector(partial(Growing, declared), policy, replay_buffer=buffer, **options))
    buffer.dumps(tmp_path)
    loaded = ReplayBuffer.load(tmp_path)
    steps = [loaded[row] for row in range(0, 12, num_envs)][:4]
    assert [len(step["observation"]) for step in steps] == [1, 2, 3, 1]
    assert [len(step["next", "observation"]) for step in steps] == [2, 3, 4, 2]
    assert [step["action"] for step in steps] == [0, 1, 0, 0]


@pytest.mark.parametrize("split_trajs", [False, True])
def test_changing_shapes_are_yielded_as_a_lazy_stack(split_trajs):
    batch = next(iter(Collector(Growing, frames_per_batch=4, split_trajs=split_trajs)))
    assert batch.names[-1] == "time"
    assert (batch[0, 2] if split_trajs else batch[2])["observation"].shape == (3, 2)


@pytest.mark.parametrize("declared", [True, False])
def test_changing_shapes_are_refused_elsewhere(declared):
    with pytest.raises(InputError, match="list storage"):
        list(iter(Collector(Growing(declared), frames_per_batch=4, replay_buffer=tensor_buffer())))
