"""The random policy, and telling what any other takes."""

from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from rbtool.data.spaces import Space


class RandomPolicy:
    """Uniformly random actions. In a collector, the collector's seed decides them."""

    def __init__(self, action_space: Space) -> None:
        self.action_space = action_space

    def __call__(self, observation: Any = None) -> Any:
        return self.action_space.sample()


def takes_mask(policy: Any) -> bool:
    """Whether it is called with an action mask beside the observation."""
    return bool(getattr(policy, "takes_mask", False))


def takes_tensordict(policy: Any) -> bool:
    has_keys = hasattr(policy, "in_keys") and hasattr(policy, "out_keys")
    return has_keys or isinstance(policy, TensorDictModuleBase)


def input_dtype(policy: Any) -> type | None:
    """Where a float32 network meets float64 observations, such as MuJoCo's, they are narrowed."""
    if not isinstance(policy, nn.Module) or getattr(policy, "takes_any_dtype", False):
        return None
    return np.float32 if {p.dtype for p in policy.parameters()} == {torch.float32} else None
