"""Chains of transforms and functions."""

import pytest
import torch
from tensordict import TensorDict

from rbtool.errors import InputError
from rbtool.transforms import Compose, ObservationNorm, RewardClipping, VecNorm
from tests.transforms.steps import column, reset, step


def add_one(value):
    return value + 1


def double(value):
    return value * 2


def test_every_spelling_runs_in_order_on_any_data():
    members = [add_one, double]
    assert Compose(*members)(1) == Compose(members)(1) == Compose(transforms=members)(1) == 4


def test_it_is_a_sequence():
    chain = Compose(add_one)
    chain.append(double)
    chain.insert(-2, double)
    assert (len(chain), chain(1), chain[1:](1), chain[0](5)) == (3, 6, 4, 10)
    assert [member(3) for member in chain] == [6, 4, 6]


@pytest.mark.parametrize("index", [2, -2])
def test_inserting_out_of_range_is_refused(index):
    with pytest.raises(InputError, match="index must be from -1 to 1"):
        Compose(double).insert(index, double)


@pytest.mark.parametrize("member", [3, VecNorm])
def test_only_callables_and_instances_are_taken(member):
    with pytest.raises(InputError, match="A transform must be"):
        Compose(double, member)


def test_inverses_run_in_reverse():
    keys = {"in_keys": "x", "in_keys_inv": "x"}
    chain = Compose(ObservationNorm(1, 1, **keys), ObservationNorm(0, 2, **keys))
    assert chain.has_inverse and not Compose(double).has_inverse
    assert chain(TensorDict(x=3.0))["x"] == 8
    assert chain.inv(TensorDict(x=8.0))["x"] == 3


def test_a_function_may_work_in_place_on_resets_and_steps():
    def describe(data):
        data["twice"] = data["observation"] * 2

    chain = Compose(describe)
    root = reset(chain, column([1]))
    assert (root["twice"], step(chain, root, column([2]))["twice"]) == (2, 4)


def test_state_is_flat_and_prefixed_by_position():
    source = Compose(RewardClipping(0), Compose(ObservationNorm(1, 2)))
    target = Compose(RewardClipping(0), Compose(ObservationNorm()))
    state = source.state_dict()
    assert list(state) == ["1.0.loc", "1.0.scale"]
    target.load_state_dict(state)
    assert target[1]({"observation": torch.ones(1)})["observation"] == 3
    for other in (Compose(double), Compose(double, double)):
        with pytest.raises(InputError, match="saved from"):
            other.load_state_dict(state)
