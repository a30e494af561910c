"""Action masks: [B, actions] flags that are true for what may be chosen, or None for all."""

import torch
from torch import Tensor


def only_allowed(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else scores.where(mask, -torch.inf)


def allowed_with(action: Tensor, mask: Tensor | None) -> Tensor | None:
    """The mask with the stored action allowed too, since a loss would be infinite without it."""
    return None if mask is None else mask.scatter(1, action.view(-1, 1), True)
