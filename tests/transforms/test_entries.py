"""Transforms that rename, join, reshape, cast, check or pin entries."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbtool import transforms as T
from rbtool.errors import InputError
from tests.transforms.steps import column, on_pixels, reset


def test_rename_moves_any_entry_and_back():
    keys = [("a", "b"), "text"], ["c", "label"]
    transform = T.RenameTransform(*keys, *keys)
    data = TensorDict({"a": {"b": 1}, "text": "up"})
    assert transform(data).to_dict() == {"c": 1, "label": "up"}
    assert transform.inv(transform(data)).to_dict() == data.to_dict()
    assert T.RenameTransform("a", "b", create_copy=True)({"a": 1}) == {"a": 1, "b": 1}


def test_cat_tensors_sorts_and_deletes_unless_told_not_to():
    data = TensorDict({"b": column([2]), "a": {"x": column([1])}, "c": torch.tensor([3.0])}, [1])
    result = T.CatTensors(["b", ("a", "x")], "out")(data)
    assert (result["out"].tolist(), set(result.keys())) == ([[1, 2]], {"c", "out"})
    keep = T.CatTensors(["c", "b"], "out", sort=False, del_keys=False, unsqueeze_if_oor=True)
    assert keep(data)["out"].tolist() == [[3, 2]] and "b" in keep(data)
    with pytest.raises(InputError, match=r"cannot join 'b' \[1, 1\], 'c' \[1\]"):
        T.CatTensors(["b", "c"])(data)


def test_cat_tensors_joins_a_dict_observation_by_default():
    parts = {"observation": {"v": column([2]), "p": column([1])}}
    result = T.CatTensors(out_key="observation")(TensorDict({**parts, "next": parts}, [1]))
    assert result["observation"].tolist() == result["next", "observation"].tolist() == [[1, 2]]


def test_double_to_float():
    result = T.DoubleToFloat()({"a": {"b": np.ones(1)}, "count": np.ones(1, int)})
    assert (result["a"]["b"].dtype, result["count"].dtype) == (np.float32, int)
    transform = T.DoubleToFloat([], in_keys_inv="action")
    assert transform.inv(TensorDict(action=torch.ones(1)))["action"].dtype == torch.float64


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_the_finite_check_says_where(bad):
    data = TensorDict({"text": "a", "next": {"x": torch.tensor([0, bad])}}, [2])
    with pytest.raises(InputError, match=rf"\('next', 'x'\) is not finite.*{bad} at index \[1\]"):
        T.FiniteTensorDictCheck()(data)


def test_pinning_needs_an_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(InputError, match="needs an accelerator"):
        T.PinMemoryTransform()


@pytest.mark.gpu
def test_pinning():
    assert on_pixels(T.PinMemoryTransform(), torch.ones(2)).is_pinned()


def test_shapes():
    pixels = torch.zeros(2, 1, 3)
    assert on_pixels(T.FlattenObservation(-3, -2), pixels).shape == (2, 3)
    assert on_pixels(T.UnsqueezeTransform(-1, in_keys="pixels"), pixels).shape == (2, 1, 3, 1)
    squeeze = T.SqueezeTransform(-2, in_keys="pixels", in_keys_inv="pixels")
    assert on_pixels(squeeze, pixels).shape == (2, 3)
    assert on_pixels(squeeze.inv, pixels).shape == (2, 1, 1, 3)
    with pytest.raises(InputError, match="loses the batch dimensions"):
        T.FlattenObservation(-3, -1)(TensorDict({"pixels": pixels}, [2]))


def test_a_positive_dim_in_a_collector_is_that_of_one_observation():
    transform = T.UnsqueezeTransform(0, allow_positive_dim=True, in_keys="observation")
    assert reset(transform, torch.zeros(2, 3))["observation"].shape == (2, 1, 3)
