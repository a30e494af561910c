"""What a log covers: which actions it has tried in which states, and where its states end."""

import math

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.evaluation.judge.steps import Choices, JudgedSteps
from rbtool.models.bootstrap import Scaling

QUERIES = 2000
"""So many states are enough to measure a share."""

_REFERENCES = 30_000
_FEWEST_NEIGHBOURS = 32
_STITCHED_STEPS, _STITCH_NEIGHBOURS, _STITCHES = 4000, 24, 3
_EDGE_ROWS = 40
_THIN_EDGE = 0.02
"""An edge is thin if its rows are spread over this share of a range. Otherwise it is a wall."""


class Support:
    """Compares an action with those that were logged in the nearest states.

    Args:
        states: The features of logged states.
        actions: The features of the actions that were taken there.
        amounts: Which of those features are continuous. The others are one-hot.
    """

    def __init__(
        self, states: Tensor, actions: Tensor, generator: torch.Generator, *, amounts: slice
    ) -> None:
        self._scaling = Scaling.of(states)
        self._stretch = torch.eye(actions.shape[1])
        if actions[:, amounts].numel():
            self._stretch[amounts, amounts] = _stretch_thin(actions[:, amounts])
        actions = actions @ self._stretch
        rows = torch.randperm(len(states), generator=generator)[:_REFERENCES]
        self._states, self._actions = self._scaling(states[rows]), actions[rows]
        self._neighbours = min(max(_FEWEST_NEIGHBOURS, math.isqrt(len(rows))), len(rows) - 1)
        gaps, spreads = self._gaps(self._states[:QUERIES], self._actions[:QUERIES], are_logged=True)
        # One-hot actions are 0 or 1 apart. Others lie in [-1, 1], where a small gap is harmless.
        harmless = min(0.2, actions.std(dim=0).max().item())
        self._limit = gaps.quantile(0.95).clamp(harmless, 0.99)
        self._linear_limit = (2 * spreads.median()).clamp(max=0.5).maximum(self._limit)
        self._of_log = gaps

    def untried_share(self, states: Tensor, actions: Tensor, *, is_linear: bool = False) -> float:
        """Return the share of these steps in which nothing like the action was tried.

        Only the share beyond that of the log's own actions counts.

        Args:
            is_linear: Whether the system is, so that what was tried shows a little more.
        """
        gaps, _ = self._gaps(self._scaling(states), actions @ self._stretch, are_logged=False)
        limit = self._linear_limit if is_linear else self._limit
        # Nothing shows that a system stays linear beyond the logged range of an action.
        is_untried = gaps > torch.where(actions.abs().amax(dim=1) <= 1, limit, self._limit)
        return max(0.0, (is_untried.float().mean() - (self._of_log > limit).float().mean()).item())

    def _gaps(self, states: Tensor, actions: Tensor, *, are_logged: bool) -> tuple[Tensor, Tensor]:
        """Return how far each action is from the nearest that was tried, and how those vary."""
        gaps, spreads = [], []
        for rows in torch.arange(len(states)).split(250):
            distances = torch.cdist(states[rows], self._states)
            if are_logged:
                distances[torch.arange(len(rows)), rows] = torch.inf
            nearest = distances.topk(self._neighbours, largest=False, sorted=False).indices
            tried = self._actions[nearest]
            gaps.append((actions[rows, None] - tried).abs().amax(dim=2).amin(dim=1))
            spreads.append(tried.std(dim=1).amin(dim=1))
        return torch.cat(gaps), torch.cat(spreads)


def _stretch_thin(actions: Tensor) -> Tensor:
    """Return a matrix that stretches the combinations of actions that the log hardly varied.

    If fuel and air were always moved together, even a small difference between them is new.
    """
    variances, directions = torch.linalg.eigh(torch.atleast_2d(actions.T.cov()))
    deviations = variances.clamp(min=1e-12).sqrt()
    return directions * (deviations.max() / deviations / 2).clamp(1, 1000) @ directions.T


def share_at_edge(steps: JudgedSteps, now: Choices, after: Choices, starts: Choices) -> float:
    """Return the share of its discounted time that a policy spends at the edge of the log.

    This follows the policy with no simulator, by stitching logged steps together: each successor
    goes on as the steps did that began near it and acted most like the policy. A policy that would
    leave the logged states gets no further than their edge, and stays there.

    Args:
        now: The policy's choices at the judged transitions, and `after` those at their successors.
    """
    if not steps.measured:
        return 0.0
    reached = steps.measurements(steps.rows, successors=True)[steps.continues]
    if len(reached) < 10 * _EDGE_ROWS:
        return 0.0
    outward = torch.cat([reached, -reached], dim=1)
    outermost = outward.topk(min(_EDGE_ROWS, len(reached) // 100) + 1, dim=0).values
    size = (outermost[0] + outermost[0].roll(reached.shape[1])).clamp(min=1e-200)
    is_thin = outermost[0] - outermost[-1] > _THIN_EDGE * size
    is_at_edge = torch.zeros(len(steps.rows), dtype=torch.bool)
    is_at_edge[steps.continues] = ((outward > outermost[-1]) & is_thin).any(dim=1)

    # Far states are rare, and must be in the sample for a stitched run to reach them.
    scale, generator = Scaling.of(now.state), torch.Generator().manual_seed(steps.seed)
    remoteness = scale(now.state).abs().amax(dim=1)
    chances = (1 + remoteness) ** 4 + 1e6 * is_at_edge
    rows = chances.multinomial(min(_STITCHED_STEPS, len(chances)), generator=generator)
    states, actions = scale(now.state[rows]), now.logged[rows]

    def stitches(ends: Choices, picks: Tensor) -> Tensor:
        distances = torch.cdist(scale(ends.state[picks]), states)
        near = distances.topk(_STITCH_NEIGHBOURS, largest=False).indices
        unlikeness = (actions[near] - ends.chosen[picks, None]).square().sum(dim=2)
        return near.gather(1, unlikeness.argsort(dim=1, stable=True)[:, :_STITCHES]).flatten()

    following = stitches(after, rows)
    first = stitches(starts, torch.randperm(len(starts.state), generator=generator)[:QUERIES])
    visits: Array = np.bincount(first, minlength=len(rows)) / len(first)
    discount, time = (steps.gamma * steps.continues[rows] / _STITCHES).numpy(), np.zeros(len(rows))
    for _ in range(round(3 * steps.horizon)):
        time += visits
        visits = np.bincount(following, (visits * discount).repeat(_STITCHES), len(rows))
    share = time[is_at_edge[rows].numpy()].sum() / time.sum()
    return max(0.0, float(share) - 3 * is_at_edge.double().mean().item())
