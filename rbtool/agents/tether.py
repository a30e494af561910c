"""Holding an actor near the data's actions, by a force that needs no tuning.

    actor = -Q(s, b) + slope / reach * distance(pi(s), a)

Here `slope` is the root mean square of |dQ/db| over the batch, and no state's Q may pull harder
than that. So Q pulls with at most `reach` times the force of the distance, whatever its units.

The distance is not squared, so every logged action pulls equally hard. The actor comes to rest
where the logged actions behind it outnumber those ahead by the share `reach`. In one dimension that
is their (1 + reach) / 2 quantile: near the median if they are narrow, and far off if they are wide.

A choice among options has no slope, so the actor learns to give each option k the score

    reach * -min(regret(k) / clear regret, 1) + (1 if k is the logged option, else 0)

The regret is how far Q falls short of the best option's. On average, the second term is the share
of the log that took k. So the best option wins only if its share is within `reach` of the commonest
one's. With two options, that is the same quantile.
"""

import torch
from torch import Tensor

# Distances below this are rounded off, so that the loss has no kink for the actor to bounce in.
_ROUNDING = 0.1
# Where Q is flat, the actor must still be drawn to the data.
_LEAST_SLOPE = 1e-4
# This share of the usual regret counts in full. A few states, as near a crash, hold most of it.
_CLEAR_REGRET = 0.1
SHARPNESS = 6.0
"""An option's logit is its score times this, so one that is 1 behind is drawn once in 400."""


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


def tethered_choice_loss(q: Tensor, logits: Tensor, stored: Tensor, reach: float) -> Tensor:
    """Return an actor's loss for one choice, in the units of Q. A `reach` of 1 lets go.

    It is a squared error, since a softmax that has settled on one option would hardly move again.

    Args:
        q: The [B, options] values, without gradients.
        stored: The logged options, one-hot.
    """
    regret = q.amax(dim=1, keepdim=True) - q
    usual = (regret * stored).sum(dim=1).square().mean().sqrt().clamp(min=_LEAST_SLOPE)
    scores = -reach * (regret / (_CLEAR_REGRET * usual)).clamp(max=1)
    if reach < 1:
        scores = scores + stored
    wanted = SHARPNESS * (scores - scores.mean(dim=1, keepdim=True))
    return usual / reach * (logits - wanted).square().sum(dim=1).mean() / (2 * SHARPNESS)
