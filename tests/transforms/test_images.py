"""Transforms of images."""

import pytest
import torch

from rbtool import transforms as T
from rbtool.errors import InputError
from tests.transforms.steps import on_pixels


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
