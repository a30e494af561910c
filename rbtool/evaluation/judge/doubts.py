"""The checks that can turn a verdict into "cannot tell".

Each check gives a `Doubt` or None. The first ones are about the log, and hold for any policy. The
others are about one policy and its estimate.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rbtool.analysis.checks.determinism import DeterminedActions, are_determined
from rbtool.analysis.episodes import walk
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset
from rbtool.evaluation.judge.effects import Directions, Effects
from rbtool.evaluation.judge.estimator import Estimate
from rbtool.evaluation.judge.steps import Choices, JudgedSteps
from rbtool.models.bootstrap import Scaling
from rbtool.models.policy import Policy
from rbtool.wording import listed

POOR_MODEL = "a learned simulator does not reproduce the log's own returns"

_FEWEST_BLOCKS = 8
_MOST_UNSUPPORTED = 0.1
_MOST_OUTSIDE = 0.05
_SAMPLED_ROWS = 20_000
_QUERIES, _REFERENCES, _NEIGHBOURS = 2000, 30_000, 32


class Doubt(NamedTuple):
    """A reason to give no verdict. Its `kind` is stable, for scripts."""

    kind: str
    message: str


def unobserved_cause(datasets: Sequence[Dataset], summaries: Sequence[Summary]) -> Doubt | None:
    """Look for the trace of something outside the observation that drove the actions.

    This is the check of `inspect-buffer`. Give it all the data, as a held-out part shows less.
    """
    for dataset, summary in zip(datasets, summaries, strict=True):
        check = DeterminedActions(dataset)
        for chunk in walk(dataset):
            check.update(chunk)
        if problem := check.unobserved_cause(summary):
            source = f"{summary.source}: " if len(datasets) > 1 else ""
            return Doubt(problem.kind, source + problem.message)
    return None


def determined_actions(steps: JudgedSteps, policy: Policy) -> Doubt | None:
    """Check that the logged actions vary in states that look alike to the policy."""
    picks = np.random.default_rng(0).permutation(len(steps.rows))[:_SAMPLED_ROWS]
    rows = steps.rows[picks]
    choices = steps.choices(policy, rows)
    states, actions = choices.state.double().numpy(), choices.logged.double().numpy()
    if steps.is_discrete:
        actions = actions.argmax(axis=1, keepdims=True)
    if not are_determined(states, actions, rows, steps.is_discrete):
        return None
    return Doubt(
        "determined_actions",
        "The log's actions never vary for a given state, so it does not show what other actions "
        "would do.",
    )


def few_episodes(steps: JudgedSteps) -> Doubt | None:
    if steps.blocks >= _FEWEST_BLOCKS:
        return None
    return Doubt(
        "few_episodes",
        f"The data has too few episodes or blocks of time, {steps.blocks}, to say how another such "
        "log would differ.",
    )


def contradicted_effects(learned: Effects, known: Directions) -> Doubt | None:
    if not (opposite := learned.contradictions(known)):
        return None
    return Doubt(
        "contradicted_effects",
        f"In this log {listed(opposite)}, and the schema's `effects` says the opposite. So the "
        "actions probably answered something that the log leaves out, whose effect is mistaken for "
        "theirs. Add it to the observation, or log a period in which the actions follow only the "
        "observation and fresh random noise.",
    )


def unsupported_share(choices: Choices, generator: torch.Generator) -> float:
    """Return the share of states in which nothing like the policy's action was tried.

    An action is compared with those that were logged in the nearest states. Only the share beyond
    that of the log's own actions counts.
    """
    rows = torch.randperm(len(choices.state), generator=generator)[:_REFERENCES]
    states = Scaling.of(choices.state)(choices.state[rows])
    logged, chosen = choices.logged[rows], choices.chosen[rows]
    count = min(_NEIGHBOURS, len(rows) - 1)
    gaps = []
    for queries in torch.arange(min(_QUERIES, len(rows))).split(250):
        distances = torch.cdist(states[queries], states)
        distances[torch.arange(len(queries)), queries] = torch.inf
        tried = logged[distances.topk(count, largest=False).indices]
        both = torch.stack([logged[queries], chosen[queries]]).unsqueeze(2)
        gaps.append((both - tried).abs().amax(dim=3).amin(dim=2))
    of_log, of_policy = torch.cat(gaps, dim=1)
    # One-hot actions are 0 or 1 apart. Others lie in [-1, 1], where a small gap does not matter.
    harmless = 0.5 * min(0.2, logged.std(dim=0).max().item())
    limit = of_log.quantile(0.95).clamp(harmless, 0.99)
    return max(0.0, ((of_policy > limit).float().mean() - (of_log > limit).float().mean()).item())


def unsupported_actions(share: float) -> Doubt | None:
    if share <= _MOST_UNSUPPORTED:
        return None
    return Doubt(
        "unsupported_actions",
        f"The policy's actions leave the data: in about {share:.0%} of the logged states, nothing "
        "like them was tried.",
    )


def unseen_states(estimate: Estimate) -> Doubt | None:
    if (estimate.outside_share or 0) <= _MOST_OUTSIDE:
        return None
    return Doubt(
        "unseen_states",
        f"The policy's actions lead out of the data: about {estimate.outside_share:.0%} of its "
        "time would be spent beyond the logged range of the observations.",
    )


def not_converged(estimate: Estimate) -> Doubt | None:
    if estimate.converged:
        return None
    return Doubt(
        "not_converged", "The estimate has not converged: fitting reached its limit first."
    )


def poor_model(estimate: Estimate) -> Doubt | None:
    if estimate.reproduces_log:
        return None
    return Doubt("poor_model", f"The estimate is unreliable: {POOR_MODEL}. Try --method fqe.")
