"""Whether a policy's actions stay among those that the log holds."""

import torch

from rbtool.evaluation.judge.estimator import Scaling
from rbtool.evaluation.judge.logged import Choices

_QUERIES, _REFERENCES, _NEIGHBOURS = 2000, 30_000, 32


def unsupported_share(choices: Choices, generator: torch.Generator) -> float:
    """The share of states where the policy strays further from the actions that were logged in
    like states than the log's own actions do."""
    rows = torch.randperm(len(choices.state), generator=generator)[:_REFERENCES]
    states = Scaling.of(choices.state)(choices.state[rows])
    logged, chosen = choices.logged[rows], choices.chosen[rows]
    count = min(_NEIGHBOURS, len(rows) - 1)
    gaps = []
    for queries in torch.arange(min(_QUERIES, len(rows))).split(250):
        distances = torch.cdist(states[queries], states)
        distances[torch.arange(len(queries)), queries] = torch.inf
        near = logged[distances.topk(count, largest=False).indices]
        both = torch.stack([logged[queries], chosen[queries]]).unsqueeze(2)
        gaps.append((both - near).abs().amax(dim=3).amin(dim=2))
    own, theirs = torch.cat(gaps, dim=1)
    # One-hot actions are 0 or 1 apart. Others are in [-1, 1], where a hair's breadth is no matter.
    limit = own.quantile(0.95).clamp(0.5 * logged.std(dim=0).max().clamp(max=0.2).item(), 0.99)
    return max(0.0, ((theirs > limit).float().mean() - (own > limit).float().mean()).item())
