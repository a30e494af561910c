"""The checks that can turn a verdict into "cannot tell".

Each check gives a `Doubt` or None. The first ones are about the log, and hold for any policy. The
others are about one policy and its estimate.
"""

from collections.abc import Collection
from typing import NamedTuple

from rbtool.analysis.checks.determinism import SETTLING_A_CAUSE
from rbtool.evaluation.judge.effects import Directions, Effects
from rbtool.evaluation.judge.estimator import Estimate
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.wording import as_typed, counted, listed

POOR_MODEL = "a learned simulator does not reproduce the log's own returns"

_FEWEST_BLOCKS = 8
_MOST_UNSUPPORTED = 0.1
_MOST_OUTSIDE = 0.05


class Doubt(NamedTuple):
    """A reason to give no verdict. Its `kind` is stable, for scripts."""

    kind: str
    message: str


MIXED_SYSTEMS = Doubt(
    "mixed_systems",
    "The system responds more strongly in some episodes than in others, as if they came from "
    "different machines. A policy that suits their average may fail on some. Judge each machine's "
    "log by itself, or add what tells them apart to the schema's `inputs`.",
)


def few_episodes(steps: JudgedSteps) -> Doubt | None:
    if steps.blocks >= _FEWEST_BLOCKS:
        return None
    return Doubt(
        "few_episodes",
        f"The data has too few episodes or blocks of time, {steps.blocks}, to say how another such "
        "log would differ.",
    )


def short_episodes(steps: JudgedSteps, effects: Effects) -> Doubt | None:
    """Doubt a value that mostly lies beyond episodes in which no action shows an effect."""
    length = steps.runs.opening_steps
    is_idle = effects.followed_steps and not any(effects.directions.values())
    if not is_idle or steps.runs.outcomes(steps.start_rows, length).share >= 0.5:
        return None
    return Doubt(
        "short_episodes",
        f"No action has a clear effect within episodes of about {counted(length, 'step')}, and "
        "most of a value comes later, when an effect may well show. Log longer episodes. If the "
        f"actions change nothing but their own reward, pass {as_typed('--gamma 0', 'gamma=0')}.",
    )


def contradicted_effects(learned: Effects, known: Directions) -> Doubt | None:
    if not (opposite := learned.contradictions(known)):
        return None
    return Doubt(
        "contradicted_effects",
        f"In this log {listed(opposite)}, and the schema's `effects` says the opposite. So the "
        "actions probably answered something that the log leaves out, whose effect is mistaken for "
        f"theirs. {SETTLING_A_CAUSE}",
    )


def contradicted_inputs(learned: Effects, inputs: Collection[str]) -> Doubt | None:
    if not (found := learned.on(inputs)):
        return None
    return Doubt(
        "contradicted_inputs",
        f"In this log {listed(found)}, which the schema's `inputs` says that no action changes. If "
        "the actions do change it, take it out of `inputs`. Otherwise they anticipated it, as from "
        "a forecast. Add that forecast to the log.",
    )


def unsupported_actions(estimate: Estimate) -> Doubt | None:
    if estimate.unsupported_share <= _MOST_UNSUPPORTED:
        return None
    return Doubt(
        "unsupported_actions",
        f"The policy's actions leave the data: in about {estimate.unsupported_share:.0%} of the "
        "states that it would meet, nothing like them was tried.",
    )


def leaves_log(estimate: Estimate) -> bool:
    return estimate.outside_share > _MOST_OUTSIDE


def unseen_states(estimate: Estimate) -> Doubt | None:
    if not leaves_log(estimate):
        return None
    return Doubt(
        "unseen_states",
        f"The policy's actions lead out of the data: about {estimate.outside_share:.0%} of its "
        "time would be spent in states that the log does not cover.",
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
    return Doubt("poor_model", f"The estimate is unreliable: {POOR_MODEL}. More data may help.")
