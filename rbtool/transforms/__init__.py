"""Transforms for samples, for rows being written and for a collector's steps."""

from rbtool.transforms.actions import DiscreteActionProjection, gSDENoise
from rbtool.transforms.base import Transform
from rbtool.transforms.compose import Compose
from rbtool.transforms.entries import (
    CatTensors,
    DoubleToFloat,
    FiniteTensorDictCheck,
    FlattenObservation,
    PinMemoryTransform,
    RenameTransform,
    SqueezeTransform,
    UnsqueezeTransform,
)
from rbtool.transforms.episodes import CatFrames, RewardSum, StepCounter
from rbtool.transforms.images import CenterCrop, GrayScale, Resize, ToTensorImage
from rbtool.transforms.normalization import ObservationNorm, VecNorm
from rbtool.transforms.rewards import BinarizeReward, RewardClipping, RewardScaling

__all__ = [
    "BinarizeReward",
    "CatFrames",
    "CatTensors",
    "CenterCrop",
    "Compose",
    "DiscreteActionProjection",
    "DoubleToFloat",
    "FiniteTensorDictCheck",
    "FlattenObservation",
    "GrayScale",
    "ObservationNorm",
    "PinMemoryTransform",
    "RenameTransform",
    "Resize",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "SqueezeTransform",
    "StepCounter",
    "ToTensorImage",
    "Transform",
    "UnsqueezeTransform",
    "VecNorm",
    "gSDENoise",
]
