"""Holding a continuous actor near the data's actions, by a force that needs no tuning.

    actor = -Q(s, b) + slope / reach * distance(pi(s), a)

Here `slope` is the root mean square of |dQ/db| over the batch, and no state's Q may pull harder
than that. So Q pulls with at most `reach` times the force of the distance, whatever its units.

The distance is not squared, so every logged action pulls equally hard. The actor comes to rest
where the logged actions behind it outnumber those ahead by the share `reach`. In one dimension that
is their (1 + reach) / 2 quantile: near the median if they are narrow, and far off if they are wide.
"""

import torch
from torch import Tensor

# Distances below this are rounded off, so that the loss has no kink for the actor to bounce in.
_ROUNDING = 0.1
# Where Q is flat, the actor must still be drawn to the data.
_LEAST_SLOPE = 1e-4


def tethered_loss(
    q: Tensor, action: Tensor, stored: Tensor, reach: float, centre: Tensor | None = None
) -> Tensor:
    """Return an actor's loss, in the units of Q. A `reach` of 1 lets go, and leaves only -Q.

    Args:
        q: The values of the actor's [B, size] `action`, from a frozen critic.
        centre: The action that is held near `stored`, if `action` was sampled around it.
    """
    if reach == 1:
        return -q.mean()
    (pull,) = torch.autograd.grad(q.sum(), action)
    steepness = pull.norm(dim=1, keepdim=True)
    slope = steepness.square().mean().sqrt().clamp(min=_LEAST_SLOPE)
    pull = pull * (slope / steepness.maximum(slope))
    # This adds zero to Q, and gives it the limited pull as its gradient.
    gain = q.detach().mean() + (pull * (action - action.detach())).sum(dim=1).mean()
    offset = (action if centre is None else centre) - stored
    distance = (offset.square().sum(dim=1) + _ROUNDING**2).sqrt().mean()
    return slope / reach * distance - gain
