"""Saving a policy from the user's own loop."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import rbtool
from rbtool.errors import InputError
from tests.own_networks import Function

CARTPOLE = gymnasium.make("CartPole-v1").observation_space, Discrete(2)


def balancing():
    layer = nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0, 0, 0, 0], [0.1, 0.5, 3, 1]])
    return nn.Sequential(layer, nn.Dropout(0.9))


@pytest.mark.slow
def test_a_module_with_an_environments_id_needs_nothing_more(cli):
    module = balancing()
    rbtool.save_policy(module, "p", env="CartPole-v1")
    assert module.training and all(one.requires_grad for one in module.parameters())
    assert cli.json("evaluate p --episodes 1")["return"]["mean"] == 500
    cli.ok("collect env=auto policy=checkpoint policy.path=p collector.total_frames=9 out=d")
    cli.ok("export p p.pt2")


@pytest.mark.slow
def test_data_gives_a_module_its_columns_ranges_and_limit(tmp_path):
    pandas = pytest.importorskip("pandas")
    random = np.random.default_rng(0)
    log = pandas.DataFrame(random.uniform(0, 1, (50, 3)), columns=["temp", "flow", "heat"])
    heat = {"low": 0, "high": 1, "max_change": 0.25}
    schema = {"observation": ["temp", "flow"], "action": {"heat": heat}}
    module = Function(lambda x: x[:, 0] - x[:, 1])
    policy = rbtool.load_policy(rbtool.save_policy(module, tmp_path / "p", data=log, schema=schema))
    act, now = policy.start(action=[0]), pandas.DataFrame({"flow": [0.5], "temp": [0.9]})
    assert [act(now).item() for _ in range(2)] == pytest.approx([0.25, 0.4], abs=1e-5)
    assert act.familiar.all() and not policy.familiar({"flow": 0.5, "temp": 7})


@pytest.mark.slow
def test_spaces_are_enough_and_a_random_network_is_not_exported(tmp_path):
    spaces = {"observation_space": Box(-1, 1), "action_space": Box(-9, 9)}
    path = rbtool.save_policy(Function(torch.randn_like), tmp_path / "new" / "p", **spaces)
    assert np.std(rbtool.load_policy(path)(np.zeros((500, 1)))) == pytest.approx(1, abs=0.2)
    with pytest.raises(InputError, match="draws random numbers"):
        rbtool.export(path, tmp_path / "p.pt2")


def test_a_policy_keeps_its_facts_and_gains_an_environment(tmp_path):
    policy = rbtool.Policy(*CARTPOLE, [4])
    policy.metadata["gamma"] = 0.5
    loaded = rbtool.load_policy(rbtool.save_policy(policy, tmp_path / "p", env="CartPole-v1"))
    assert type(loaded) is rbtool.Policy and policy.metadata == {"gamma": 0.5}
    assert (loaded.metadata["gamma"], loaded.metadata["env"]["id"]) == (0.5, "CartPole-v1")
    with pytest.raises(InputError, match="pass overwrite=True"):
        rbtool.save_policy(policy, tmp_path / "p")
    rbtool.save_policy(policy, tmp_path / "p", overwrite=True)
    assert "env" not in rbtool.load_policy(tmp_path / "p").metadata


@pytest.mark.parametrize(
    ("policy", "keys", "message"),
    [
        (len, {"env": "CartPole-v1"}, "policy must be a torch.nn.Module"),
        (balancing(), {}, "Pass env, or data, or observation_space"),
        (balancing(), {"observation_space": CARTPOLE[0]}, "action_space must be a Gymnasium space"),
        (balancing(), {"env": "Pendulum-v1"}, "fails on a batch"),
        (balancing(), {"env": "CartPole-v1", "schema": {}}, "Pass data too"),
        (balancing(), {"env": 3}, "env must be"),
        (rbtool.Policy(*CARTPOLE, [4]), {"env": "Pendulum-v1"}, "does not fit env"),
        (rbtool.Policy(*CARTPOLE, [4]), {"action_space": Discrete(2)}, "has its own spaces"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(policy, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        rbtool.save_policy(policy, tmp_path / "p", **keys)
    assert not any(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused_by_name(tmp_path):
    scripted = torch.jit.script(nn.Linear(4, 2))
    traced = torch.jit.trace(nn.Linear(4, 2), torch.zeros(3, 4))
    for module in (scripted, traced, nn.Sequential(scripted)):
        with pytest.raises(InputError, match="Linear is a TorchScript module"):
            rbtool.save_policy(module, tmp_path / "p", env="CartPole-v1")
    with pytest.raises(InputError, match="Linear is a TorchScript module"):
        rbtool.train({"agent.encoder": scripted}, mode="online", env="cartpole", out=tmp_path / "r")
