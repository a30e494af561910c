"""Which fields are kept as frames."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rbtool.data.steps import REWARD, Key
from rbtool.errors import InputError

IMAGE_BYTES = 4096
"""From this size on, the saving is worth a slower write unasked."""
SMALLEST_FRAME = 64
"""Below this size, numbers and headers would take what was saved."""


@dataclass(frozen=True)
class Framing:
    store_once: bool | None = None
    """Whether a field shares frames with its namesake under "next". None is for large fields."""
    level: int | None = None
    """Of zstd. None leaves the frames as they are."""

    def __post_init__(self) -> None:
        if not (self.store_once is None or isinstance(self.store_once, bool)):
            raise InputError(f"store_once must be true, false or None, not {self.store_once!r}.")

    def groups(
        self, layout: Mapping[Key, tuple[np.dtype[Any], tuple[int, ...]]]
    ) -> list[tuple[Key, ...]]:
        """The fields that share one set of frames: a field and its successor, or one alone."""
        if self.store_once is False:
            return []
        smallest = SMALLEST_FRAME if self.store_once else IMAGE_BYTES
        large = {
            key: (dtype, shape)
            for key, (dtype, shape) in layout.items()
            if dtype.itemsize * math.prod(shape) >= smallest
            and dtype.isnative
            and not (dtype.hasobject or key == REWARD)
        }
        groups: list[tuple[Key, ...]] = []
        for key, field in large.items():
            if any(key in keys for keys in groups):
                continue
            partner = key[1:] if key[:1] == ("next",) else ("next", *key)
            if large.get(partner) == field and not any(partner in keys for keys in groups):
                groups.append(tuple(sorted((key, partner), key=len)))
            elif self.level is not None:
                groups.append((key,))
        return groups
