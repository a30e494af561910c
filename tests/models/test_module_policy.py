"""A user's module as a policy: its convention, its memory, its file and its export."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete
from torch import nn

import rbtool
from rbtool.errors import InputError
from rbtool.evaluation.rollouts import run_episodes
from rbtool.models.module_policy import ModulePolicy
from rbtool.models.policy_file import POLICY, require_savable, save_policy
from tests.agents.support import make_task
from tests.own_networks import Function, Tally, tallies

LINE, WIDE = Box(-100, 100, (1,)), Box(-1000, 1000, (1,))


def policy_of(module, observations=LINE, actions=WIDE, **options):
    return ModulePolicy.around(module, make_task(observations, actions, **options))


class Counting(gymnasium.Env):
    """Shows 1, 2, 3, and pays ten times the action."""

    observation_space, action_space = LINE, WIDE

    def reset(self, *, seed=None, options=None):
        self.count = 1
        return np.float32([1]), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 10 * float(action[0]), self.count > 3, False, {}


def test_amounts_are_in_the_environments_units_and_inside_its_bounds():
    policy = policy_of(Function(lambda x: 3 * x), actions=Box(0, 1e6, (1,)))
    assert policy([[0.001], [-1], [1e6]])[:, 0].tolist() == [np.float32(0.001) * 3, 0, 1e6]
    assert policy_of(Function(lambda x: x), actions=Box(0, 9, (1,), np.int64))([2.6]) == [3]


def test_scores_choose_among_the_allowed_actions():
    scores = Function(lambda x: x * torch.tensor([1.0, 2.0, 3.0]))
    policy = policy_of(scores, actions=Discrete(3, start=5), takes_mask=True)
    assert [policy([1], [1, 1, 1]), policy([1], [1, 1, 0]), policy([-1], [1, 1, 1])] == [7, 6, 5]


class Echo(nn.Module):
    """Takes each part's last choice again, or else the first, and adds to its last amount."""

    def forward(self, observation, last_action):
        assert observation["kind"].dtype == torch.int64
        assert observation["level"].dtype == torch.float32
        amount = last_action["amount"] + observation["level"] + observation["kind"][:, None]
        return last_action | {"amount": amount, "switches": last_action["switches"] - 0.5}


def test_nested_spaces_come_and_go_as_dicts():
    observations = spaces.Dict(kind=Discrete(3), level=Box(0, 9, (1,), np.float64))
    actions = spaces.Dict(
        amount=WIDE, gears=spaces.MultiDiscrete([2, 3]), switches=spaces.MultiBinary(2)
    )
    act, now = policy_of(Echo(), observations, actions).start(), {"kind": 2, "level": [0.5]}

    def listed(action):
        return {name: part.tolist() for name, part in action.items()}

    assert listed(act(now)) == {"amount": [2.5], "gears": [0, 0], "switches": [0, 0]}
    applied = {"amount": [7], "gears": [1, 2], "switches": [0, 1]}
    assert listed(act(now, applied=applied)) == applied | {"amount": [9.5]}


def test_an_episode_remembers_the_applied_actions_and_the_rewards():
    policy = policy_of(Tally())
    act = policy.start()
    assert act([[1], [2]]).tolist() == [[1], [2]]
    later = act([[1], [1]], applied=[[10], [20]], reward=[100, 300])
    assert later[:, 0].tolist() == pytest.approx([4, 8])
    act.restart([0])
    assert act([[5], [0]], reward=100)[:, 0].tolist() == pytest.approx([5, 9.8])
    assert act([[0], [0]], reward=[np.nan, 0])[0] == pytest.approx(5.5)
    assert act.familiar.tolist() == [False, True]
    with pytest.raises(InputError, match=r"act\(observation, reward=...\)"):
        act([[0], [0]])
    with pytest.raises(InputError, match=r"has a memory.*policy.start"):
        policy([1])


def test_the_memory_gets_the_action_that_max_change_allowed():
    act = policy_of(Tally(), max_change=[1]).start()
    actions = [act([x], reward=0)[0] for x in (0, 50, -49.6)]
    assert actions == pytest.approx([0, 1, 0.5], abs=1e-4)


def test_a_nan_action_is_unfamiliar():
    act = policy_of(Function(torch.sqrt)).start()
    act([[4], [-4]])
    assert act.familiar.tolist() == [True, False]


def test_a_rollout_supplies_the_rewards():
    returns, _ = run_episodes(policy_of(Tally()), Counting(), range(2))
    assert returns == pytest.approx([10 * (1 + 3.2 + 6.84)] * 2)


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_collector_keeps_the_memory_through_warm_up_noise_and_batches(num_envs):
    options = {"frames_per_batch": 2 * num_envs, "total_frames": 12 * num_envs, "seed": 0}
    random_steps = 4
    with rbtool.Collector(
        Counting,
        policy_of(Tally()),
        num_envs=num_envs,
        init_random_frames=random_steps * num_envs,
        **options,
    ) as collector:
        steps = torch.cat(list(collector))
    assert not any(str(key).startswith("_") for key in steps.keys())  # noqa: SIM118
    ids, checked = steps["collector", "traj_ids"], 0
    for episode in ids.unique():
        rows = (ids == episode).nonzero()[:, 0]
        own = steps[rows]
        wanted = tallies(own["observation"], own["action"], own["next", "reward"])
        for row, action, tally in zip(rows, own["action"], wanted, strict=True):
            if row >= random_steps * num_envs:
                assert action.item() == pytest.approx(np.clip(tally, -1000, 1000), rel=1e-4)
                checked += 1
    assert checked == 8 * num_envs


def test_acting_turns_dropout_off_and_leaves_training_as_it_was():
    module = nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
    module[0].eval()
    before = torch.get_rng_state()
    policy = policy_of(module)
    assert policy([1]) == policy([1]) and not policy.is_random
    assert torch.get_rng_state().equal(before)
    assert [part.training for part in module.modules()] == [True, False, True, True, True]
    assert module[1].num_batches_tracked == 0


def test_a_random_network_repeats_its_episodes_by_their_seeds():
    policy, before = policy_of(Function(torch.randn_like)), torch.get_rng_state()
    returns, _ = run_episodes(policy, Counting(), [0, 1, 0])
    assert policy.is_random and returns[0] == returns[2] != returns[1]
    assert torch.get_rng_state().equal(before)


class Hidden(nn.Module):
    total = 0

    def forward(self, observation):
        self.total += 1
        return observation * self.total


class Unsized(nn.Module):
    def forward(self, observation, memory):
        return observation


class Forgetful(Unsized):
    memory_size = 2


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(5, 1), "Linear fails on a batch of observations .* RuntimeError"),
        (nn.Linear(1, 3), r"amounts of 'action'.* \[batch, 1\].* gave float32 of \[64, 3\]"),
        (Function(lambda x: x.argmax(dim=1)), "as floats .* gave int64"),
        (Function(lambda x: (x, x)), "and not a tuple"),
        (Unsized(), "both or neither of the attribute `memory_size`"),
        (Forgetful(), r"must return \(outputs, memory\)"),
        (Hidden(), "other outputs each time"),
        (Function(lambda x: x.cumsum(dim=0)), "depend on the others in its batch"),
    ],
)
def test_a_module_that_breaks_the_convention_is_refused_with_the_fix(module, message):
    with pytest.raises(InputError, match=message):
        require_savable(policy_of(module))


def test_the_tasks_layers_scale_any_leading_dimensions():
    stats = {("level",): (np.float32([10]), np.float32([2]))}
    observations = spaces.Dict(kind=Discrete(2), level=LINE)
    task = make_task(observations, Box(0, 100, (1,)), stats=stats)
    encoder, scaler = task.observation_encoder(), task.action_scaler()
    steps = {"kind": torch.tensor([[0, 1]]), "level": torch.tensor([[[14.0], [8.0]]]).double()}
    assert (encoder.size, encoder(steps).tolist()) == (3, [[[1, 0, 2], [0, 1, -1]]])
    assert scaler(torch.tensor([[[0.5]]])).tolist() == [[[75]]]
    assert scaler.inverse(torch.tensor([[[75.0]]])).tolist() == [[[0.5]]]
    with pytest.raises(InputError, match="needs a Box"):
        make_task(LINE, Discrete(2)).action_scaler()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("tally") / "policy"
    save_policy(policy_of(Tally(), max_change=[500]), path, {})
    return path


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_export_takes_the_memory_and_the_reward(saved, suffix, tmp_path):
    if suffix == "onnx":
        pytest.importorskip("onnxscript")
        runtime = pytest.importorskip("onnxruntime")
    report = rbtool.export(saved, tmp_path / f"policy.{suffix}")
    assert list(report["inputs"]) == ["observation", "memory", "last_reward"]
    assert list(report["memory_layout"]) == ["action", "has_action", "has_begun", "network"]
    if suffix == "onnx":
        session = runtime.InferenceSession(report["path"])

        def step(*inputs):
            return session.run(None, dict(zip(report["inputs"], inputs, strict=True)))
    else:
        program = torch.export.load(report["path"]).module()

        def step(*inputs):
            return [one.numpy() for one in program(*map(torch.tensor, inputs))]

    memory, actions = np.zeros((1, 4), np.float32), []
    for observation, reward in [(1, 999), (2, 10), (3, 32)]:  # The first reward counts for nothing.
        action, _, memory = step(np.float32([[observation]]), memory, np.float32([reward]))
        actions.append(action.item())
    assert actions == pytest.approx([1, 3.2, 6.84])


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda own: own.update(memory_size=2),
        lambda own: own.update(last_reward=False),
        lambda own: own.update(network=[]),
        lambda own: own["network"]["graph"].update(outputs=[0]),
        lambda own: own["network"]["graph"].update(outputs=[999, 999]),
        lambda own: own["network"]["graph"].update(weights=["lost"]),
        lambda own: own["network"]["graph"]["nodes"][0].update(operator="aten.from_file.default"),
        lambda own: own["network"]["graph"]["nodes"][0].update(args=["text"]),
    ],
)
def test_a_file_whose_parts_do_not_fit_is_damaged(saved, change, tmp_path):
    with POLICY.reading(saved) as (header, tensors):
        change(header["architecture"])
    POLICY.write(tmp_path / "changed", header, tensors)
    with pytest.raises(InputError, match="changed is damaged"):
        rbtool.load_policy(tmp_path / "changed")


class Watcher(nn.Module):
    """Reads a picture with a convolution and attention, and remembers it with an LSTM."""

    memory_size = 8

    def __init__(self):
        super().__init__()
        self.patches, self.lstm = nn.Conv2d(1, 4, 6, stride=6), nn.LSTM(4, 4, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, observation, memory):
        tokens = self.attention(self.patches(observation[:, None] / 255).flatten(2).mT)
        state = [part.contiguous() for part in memory[None].chunk(2, dim=-1)]
        outputs, state = self.lstm(tokens.mean(dim=1, keepdim=True), state)
        return outputs[:, 0, :1], torch.cat(state, dim=-1)


@pytest.mark.slow
def test_convolutions_attention_and_an_lstm_run_in_onnxruntime(tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    pictures = np.random.default_rng(0).integers(256, size=(3, 5, 12, 12), dtype=np.uint8)
    policy = policy_of(Watcher(), Box(0, 255, (12, 12), np.uint8))
    save_policy(policy, tmp_path / "policy", {})
    session = runtime.InferenceSession(
        rbtool.export(tmp_path / "policy", tmp_path / "p.onnx")["path"]
    )
    act, memory = policy.start(), np.zeros((5, 10), np.float32)
    for batch in pictures:
        action, _, memory = session.run(None, {"observation": batch, "memory": memory})
        assert action == pytest.approx(act(batch), abs=1e-5)
    leaves = policy.signature.leaves_at_start([torch.tensor(pictures[0])])
    assert policy.features(leaves).shape == (5, 256 + 8 + 1)
