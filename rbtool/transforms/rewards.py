"""Transforms of each step's reward."""

import math

import torch
from torch import Tensor

from rbtool.data.steps import Key
from rbtool.errors import InputError
from rbtool.options import checked
from rbtool.transforms.base import Keys, Transform
from rbtool.transforms.normalization import (
    Bounds,
    FiniteNumbers,
    Scales,
    affine,
    as_float64,
    cast_like,
)


class RewardTransform(Transform):
    """Reads "reward" by default. Whatever its keys are, a reset may lack them."""

    default_keys = ("reward",)

    def __init__(self, in_keys: Keys | None = None, out_keys: Keys | None = None) -> None:
        super().__init__(in_keys, out_keys)

    def _comes_with_a_step(self, key: Key) -> bool:
        return True


class RewardScaling(RewardTransform):
    """Computes `reward * scale + loc`, or with `standard_normal`, `(reward - loc) / scale`."""

    @checked
    def __init__(
        self,
        loc: FiniteNumbers,
        scale: Scales,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        standard_normal: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.loc, self.scale = as_float64(loc), as_float64(scale).clamp_min(1e-6)
        self.standard_normal = standard_normal

    def _apply_transform(self, value: Tensor) -> Tensor:
        return affine(value, self.loc, self.scale, divide=self.standard_normal)


class RewardClipping(RewardTransform):
    """Clamps the reward. Either bound may be left out."""

    @checked
    def __init__(
        self,
        clamp_min: Bounds | None = None,
        clamp_max: Bounds | None = None,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        if clamp_min is None and clamp_max is None:
            raise InputError("RewardClipping needs clamp_min, clamp_max or both.")
        self.clamp_min = as_float64(-math.inf if clamp_min is None else clamp_min)
        self.clamp_max = as_float64(math.inf if clamp_max is None else clamp_max)
        if (self.clamp_min > self.clamp_max).any():
            raise InputError(f"clamp_min ({clamp_min}) must not exceed clamp_max ({clamp_max}).")

    def _apply_transform(self, value: Tensor) -> Tensor:
        return value.clamp(cast_like(self.clamp_min, value), cast_like(self.clamp_max, value))


class BinarizeReward(RewardTransform):
    """Gives 1 where the reward is above zero and 0 elsewhere, as int8."""

    def _apply_transform(self, value: Tensor) -> Tensor:
        return (value > 0).to(torch.int8)
