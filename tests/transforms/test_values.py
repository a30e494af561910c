"""The transforms that need neither time nor statistics."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbtool import transforms as T
from rbtool.errors import InputError
from tests.transforms.steps import column, reset, step


def on_pixels(transform, pixels):
    return transform(TensorDict(pixels=pixels))["pixels"]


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


def test_to_tensor_image():
    pixels = torch.tensor([[[255, 0, 51], [0, 255, 0]]], dtype=torch.uint8)
    expected = torch.tensor([[[1, 0]], [[0, 1]], [[0.2, 0]]])
    torch.testing.assert_close(on_pixels(T.ToTensorImage(), pixels), expected)
    raw = on_pixels(T.ToTensorImage(False, True, "float16"), pixels)
    assert (raw.shape, raw.dtype, raw.max()) == ((1, 3, 1, 2), torch.float16, 255)
    assert on_pixels(T.ToTensorImage(shape_tolerant=True), expected).equal(expected)


def test_images_are_read_from_observation_only_without_pixels():
    image = torch.ones(3, 2, 2)
    assert T.GrayScale()({"observation": image})["observation"].shape == (1, 2, 2)
    assert T.GrayScale()({"observation": image, "pixels": image})["observation"] is image


def test_gray_scale():
    gray = on_pixels(T.GrayScale(), torch.eye(3).reshape(3, 1, 3))
    torch.testing.assert_close(gray, torch.tensor([[[0.2989, 0.587, 0.114]]]))
    with pytest.raises(InputError, match=r"'pixels', of shape \[4, 4, 3\].*ToTensorImage"):
        on_pixels(T.GrayScale(), torch.zeros(4, 4, 3))


def test_resize_antialiases_and_keeps_the_dtype():
    # Halving weighs the three nearest pixels 3:3:1.
    row = torch.tensor([[0, 7, 14, 21]], dtype=torch.uint8)
    resized = on_pixels(T.Resize([1, 2]), row)
    assert (resized.tolist(), resized.dtype) == ([[5, 16]], torch.uint8)
    assert on_pixels(T.Resize(1, 2, "nearest"), row).tolist() == [[0, 14]]
    assert on_pixels(T.Resize(2), torch.zeros(2, 5, 3, 4, 4)).shape == (2, 5, 3, 2, 2)


def test_center_crop_crops_and_pads():
    grid = torch.arange(12).reshape(3, 4)
    assert on_pixels(T.CenterCrop(1, 2), grid).tolist() == [[5, 6]]
    assert on_pixels(T.CenterCrop(4, 1), grid).tolist() == [[2], [6], [10], [0]]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (T.RewardScaling(1, 2), [-3, 1, 7]),
        (T.RewardScaling(1, 2, standard_normal=True), [-1.5, -0.5, 1]),
        (T.RewardClipping(-1, 1), [-1, 0, 1]),
        (T.RewardClipping(clamp_max=0.5), [-2, 0, 0.5]),
        (T.BinarizeReward(), [0, 0, 1]),
    ],
)
def test_rewards(transform, expected):
    data = TensorDict({"next": {"reward": column([-2, 0, 3])}}, [3])
    assert transform(data)["next", "reward"].flatten().tolist() == expected
    root = reset(transform, column([0]))
    assert step(transform, root, column([0]), reward=3.0)["reward"] == expected[2]


def test_actions_that_the_task_lacks_are_redrawn():
    torch.manual_seed(0)
    transform = T.DiscreteActionProjection(2, 4)
    actions = torch.tensor([0, 1] + [3] * 50)
    projected = transform.inv(TensorDict({"action": actions}, [52]))["action"]
    assert projected[:2].tolist() == [0, 1] and set(projected[2:].tolist()) == {0, 1}
    with pytest.raises(InputError, match="from 0 to 3"):
        transform.inv(TensorDict(action=4))


def test_one_hot_actions_are_narrowed_and_widened():
    transform = T.DiscreteActionProjection(2, 4)
    narrow = transform.inv(TensorDict(action=torch.tensor([False, True, False, False])))
    assert narrow["action"].tolist() == [0, 1]
    assert transform(narrow)["action"].tolist() == [0, 1, 0, 0]
    with pytest.raises(InputError, match="max_actions=4"):
        transform.inv(narrow)


def test_gsde_noise_lasts_for_an_episode():
    transform = T.gSDENoise(state_dim=3, action_dim=2)
    torch.manual_seed(0)
    expected = torch.randn(1, 2, 3)
    torch.manual_seed(0)
    root = reset(transform, column([0]))
    assert step(transform, root, column([0]))["_eps_gSDE"].equal(expected)
    assert not reset(transform, column([0]))["_eps_gSDE"].equal(expected)
    assert reset(T.gSDENoise(), column([0]))["_eps_gSDE"].tolist() == [[0]]
