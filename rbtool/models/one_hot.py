"""Giving a network a flag for each label of a category, where the observation has one code."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from rbtool.options import Finite, Wanted

_Codes: TypeAlias = Annotated[
    Sequence[Finite], Wanted("different codes", lambda codes: 0 < len(codes) == len(set(codes)))
]
CategoryCodes: TypeAlias = Sequence[_Codes | None]
"""For each value of an observation that is one Box: a category's codes, or None for a quantity."""


class OneHot(nn.Module):
    """Replaces each category by its flags, where it stands. A code with no label sets none."""

    cells: Tensor
    """The value that each feature is made from."""
    codes: Tensor
    is_flag: Tensor

    def __init__(self, categories: CategoryCodes) -> None:
        super().__init__()
        self.categories = [None if own is None else list(map(float, own)) for own in categories]
        self.is_category = np.array([own is not None for own in categories])
        cells = np.repeat(np.arange(len(categories)), [len(own or [1]) for own in categories])
        codes = np.array([code for own in categories for code in own or [1]], np.float32)
        self.size = len(cells)
        buffers = {"cells": cells, "codes": codes, "is_flag": self.is_category[cells]}
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        """Return [B, size] features, from float32 [B, values]."""
        picked = values.index_select(1, self.cells)
        return torch.where(self.is_flag, (picked == self.codes).to(picked.dtype), picked)

    def undo(self, features: Tensor, count: int) -> Tensor:
        """Return the first `count` values, from rows that begin with their features."""
        cells = self.cells[self.cells < count]
        terms = features[:, : len(cells)] * self.codes[: len(cells)]
        return terms.new_zeros(len(terms), count).index_add_(1, cells, terms)
