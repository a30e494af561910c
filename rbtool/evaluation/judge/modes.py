"""The part of an observation that jumps between a few values, such as flags or the hour."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

FEW_VALUES, MOST_MODES = 24, 64


def stepped_columns(states: Tensor) -> list[int]:
    return [n for n, column in enumerate(states.t()) if 1 < len(column.unique()) <= FEW_VALUES]


@dataclass(frozen=True)
class Modes:
    """A mode is one logged combination of the stepped columns, so no other is ever simulated."""

    columns: list[int]
    values: Tensor
    """[modes, columns]."""
    log_chances: Tensor
    """[modes, modes]: of each switch, over the whole log. A network adjusts them to the state."""

    @classmethod
    def of(cls, before: Tensor, after: Tensor, columns: list[int]) -> Self:
        values, numbers = torch.cat([before, after])[:, columns].unique(dim=0, return_inverse=True)
        counts = 1e-3 * torch.eye(len(values)) + 1e-6
        counts.index_put_(numbers.chunk(2), torch.ones(()), accumulate=True)
        return cls(columns, values, (counts / counts.sum(dim=1, keepdim=True)).log())

    def number(self, states: Tensor) -> Tensor:
        return torch.cdist(states[..., self.columns], self.values).argmin(dim=-1)
