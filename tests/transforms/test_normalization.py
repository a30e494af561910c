"""Standardising by fixed and by running statistics."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from rbtool.errors import InputError
from rbtool.transforms import ObservationNorm, VecNorm
from tests.transforms.steps import column


def observations(values):
    return TensorDict({"observation": column(values)}, [len(values)])


@pytest.mark.parametrize(("standard_normal", "expected"), [(False, 11), (True, 2)])
def test_observation_norm(standard_normal, expected):
    transform = ObservationNorm([1], 2, standard_normal=standard_normal)
    assert transform(observations([5]))["observation"] == expected


@pytest.mark.parametrize("standard_normal", [False, True])
def test_init_stats_standardises(standard_normal):
    transform, data = ObservationNorm(standard_normal=standard_normal), observations([1, 3, 5, 99])
    with pytest.raises(InputError, match="init_stats"):
        transform(data)
    with pytest.raises(InputError, match="two or more rows"):
        transform.init_stats(data[:1])
    transform.init_stats(data.set("mask", torch.tensor([True, True, True, False])))
    assert_close(transform(data)["observation"], column([-1, 0, 1, 48]))


def test_init_stats_for_each_channel():
    transform = ObservationNorm(standard_normal=True)
    images = torch.arange(8.0).reshape(2, 2, 1, 2)
    transform.init_stats({"observation": images}, (0, 2, 3), keep_dims=(-2, -1))
    assert transform.loc.tolist() == [[[2.5]], [[4.5]]]


def test_vec_norm_decays_earlier_rows():
    transform = VecNorm(decay=0.5)
    assert_close(transform(observations([0, 2]))["observation"], column([-1, 1]))
    # Weights 1/2, 1/2 and 1 on 0, 2 and 5: mean 3, variance 4.5.
    assert_close(transform(observations([5]))["observation"], column([2 / 4.5**0.5]))


def test_vec_norm_treats_successors_alike_and_rewards_apart():
    data = observations([0, 2]).set("next", {"observation": column([2, 4])})
    result = VecNorm()(data.set(("next", "reward"), column([10, 30])))
    assert_close(result["next", "observation"], column([1, 3]))
    assert_close(result["next", "reward"], column([-1, 1]))


def test_vec_norm_is_accurate_far_from_zero():
    transform = VecNorm(decay=1)
    for _ in range(100):
        result = transform(observations([1e4 - 0.125, 1e4 + 0.125]))
    assert_close(result["observation"], column([-1, 1]))


def test_vec_norm_learns_nothing_from_padding_or_nan():
    data = observations([0, 2, torch.nan, 9]).set("mask", torch.tensor([True, True, True, False]))
    assert_close(VecNorm()(data)["observation"][:2], column([-1, 1]))


def test_vec_norm_pools_by_shapes():
    transform = VecNorm("x", shapes=[[]])
    assert transform(TensorDict({"x": torch.tensor([[0, 2]])}, [1]))["x"].tolist() == [[-1, 1]]
    with pytest.raises(InputError, match="does not fit"):
        VecNorm("x", shapes=[[3]])({"x": torch.zeros(1, 2)})


def test_vec_norm_freezes_and_restores_a_copy_of_its_state():
    source, target = VecNorm(), VecNorm().freeze()
    with pytest.raises(InputError, match="frozen without statistics"):
        target(observations([1]))
    source(observations([0, 2]))
    state = source.state_dict()
    target.load_state_dict(state)
    state["observation.mean"] += 100
    assert target(observations([5]))["observation"] == 4
    assert source.state_dict()["observation.mean"] == 1
    assert target.unfreeze()(observations([5]))["observation"] < 2
    with pytest.raises(InputError, match="VecNorm's state"):
        target.load_state_dict({"loc": 1})


def test_vec_norm_counts_every_row_from_several_threads():
    transform = VecNorm(decay=1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(transform, (observations([value]) for value in range(200))))
    state = transform.state_dict()
    assert state["observation.weight"] == 200
    assert state["observation.mean"].item() == pytest.approx(99.5)
