"""Transforms of each step's reward."""

import math

import torch
from torch import Tensor

from rbtool.data.steps import Key
from rbtool.errors import InputError
from rbtool.transforms.arguments import Numbers, as_scale, like, number_tensor
from rbtool.transforms.base import Transform
from rbtool.transforms.batch import Keys


class RewardTransform(Transform):
    default_keys = ("reward",)

    def __init__(self, in_keys: Keys | None = None, out_keys: Keys | None = None) -> None:
        super().__init__(in_keys, out_keys)

    def _follows_step(self, key: Key) -> bool:
        return True


class RewardScaling(RewardTransform):
    """`reward * scale + loc`, or with `standard_normal`, `(reward - loc) / scale`."""

    def __init__(
        self,
        loc: Numbers,
        scale: Numbers,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        standard_normal: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.loc, self.scale = number_tensor("loc", loc), as_scale(scale, 1e-6)
        self.standard_normal = standard_normal

    def _apply_transform(self, value: Tensor) -> Tensor:
        loc, scale = like(self.loc, value), like(self.scale, value)
        return (value - loc) / scale if self.standard_normal else value * scale + loc


class RewardClipping(RewardTransform):
    """Clamps the reward. Either bound may be left out."""

    def __init__(
        self,
        clamp_min: Numbers | None = None,
        clamp_max: Numbers | None = None,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        if clamp_min is None and clamp_max is None:
            raise InputError("RewardClipping needs clamp_min, clamp_max or both.")
        low = -math.inf if clamp_min is None else clamp_min
        high = math.inf if clamp_max is None else clamp_max
        self.clamp_min = number_tensor("clamp_min", low, finite=False)
        self.clamp_max = number_tensor("clamp_max", high, finite=False)
        if (self.clamp_min > self.clamp_max).any():
            raise InputError(f"clamp_min ({clamp_min}) must not exceed clamp_max ({clamp_max}).")

    def _apply_transform(self, value: Tensor) -> Tensor:
        return value.clamp(like(self.clamp_min, value), like(self.clamp_max, value))


class BinarizeReward(RewardTransform):
    """1 where the reward is above zero and 0 elsewhere, as int8."""

    def _apply_transform(self, value: Tensor) -> Tensor:
        return (value > 0).to(torch.int8)
