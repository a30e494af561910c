"""What a log shows each action to do, beside what the user knows that it does.

A hidden cause can leave no trace in a log. It may still make an action seem to do the opposite of
what it does, which a person who knows the system sees at once.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from rbtool.analysis.checks.determinism import FEWEST_ROWS
from rbtool.analysis.regression import predict, time_blocks
from rbtool.analysis.sample import MOST_ROWS
from rbtool.data.steps import ACTION, Array, Key, dotted
from rbtool.errors import InputError, nearest
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.models.bootstrap import Scaling
from rbtool.models.policy import Policy
from rbtool.models.signature import Signature
from rbtool.wording import listed

Directions: TypeAlias = Mapping[str, Mapping[str, str]]
"""For each action, the observations that it moves, each "up" or "down"."""

_VERBS = {"up": "raises", "down": "lowers"}
_CLEAR_ERRORS = 4
"""How many standard errors an effect must be from 0."""
_SMALLEST_SHARE = 1e-3
"""A smaller share of a variance than this may be only the error of a fit."""
_MOST_NAMED = 3


@dataclass(frozen=True)
class Effects:
    """The clear effects of each action within one step, the strongest first."""

    directions: Directions
    are_labels: bool
    """Whether the actions are labels, each compared with the others, and not amounts."""

    @classmethod
    def learn(cls, steps: JudgedSteps, policy: Policy) -> Self:
        """Regress the change of each measurement on the actions, in states that are alike."""
        actions, measurements = _action_names(steps), _measurement_names(steps)
        amounts = _as_amounts(steps.signature.action_labels or [])
        directions: dict[str, dict[str, str]] = {action: {} for action in actions}
        rows = steps.rows[steps.continues.numpy()]
        if not measurements or len(rows) < FEWEST_ROWS:
            return cls(directions, are_labels=amounts is None)

        rows = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_ROWS])
        states, taken, _ = steps.choices(policy, rows)
        if steps.is_discrete and amounts is not None:
            taken = taken @ taken.new_tensor(amounts or range(taken.shape[1]))[:, None]
        changes = steps.measurements(rows, successors=True) - steps.measurements(rows)
        standardised = (Scaling.of(one)(one).double().numpy() for one in (states, taken, changes))
        slopes = _clear_slopes(*standardised, are_labels=amounts is None)
        for action, own in zip(actions, slopes, strict=True):
            for column in np.argsort(-np.abs(own))[: np.count_nonzero(own)]:
                directions[action][measurements[column]] = "up" if own[column] > 0 else "down"
        return cls(directions, are_labels=amounts is None)

    def sentences(self) -> list[str]:
        """Return a sentence for each action, with its strongest effects."""
        sentences = []
        for action, moved in self.directions.items():
            parts = [
                f"{verb} {listed(names, _MOST_NAMED)}"
                for way, verb in _VERBS.items()
                if (names := [name for name in moved if moved[name] == way])
            ]
            does = ", and ".join(parts) or "has no clear effect on the next observation"
            sentences.append(f"{self._opening.capitalize()} {action} {does}.")
        return sentences

    def contradictions(self, known: Directions) -> list[str]:
        """Return each learned effect that is the opposite of a known one, in words."""
        return [
            f"{self._opening} {action} {_VERBS[learned]} {name}"
            for action, moved in known.items()
            for name, way in moved.items()
            if (learned := self.directions[action].get(name, way)) != way
        ]

    @property
    def _opening(self) -> str:
        return "choosing" if self.are_labels else "more"


def require_known_names(known: Directions, steps: JudgedSteps) -> None:
    """Refuse stated effects that name an action or a measurement which the policy lacks."""
    moved = [name for names in known.values() for name in names]
    for kind, given, names in (
        ("actions", list(known), _action_names(steps)),
        ("measurements", moved, _measurement_names(steps)),
    ):
        if unknown := [name for name in given if name not in names]:
            raise InputError(
                f"The schema's `effects` names '{unknown[0]}', which is not one of the policy's "
                f"{kind}. {nearest(unknown[0], names)}"
            )


def _action_names(steps: JudgedSteps) -> list[str]:
    signature = steps.signature
    if (labels := signature.action_labels) and _as_amounts(labels) is None:
        return labels
    return _column_names(signature, ACTION, 1 if steps.is_discrete else signature.actions.size)


def _measurement_names(steps: JudgedSteps) -> list[str]:
    fields = steps.measured.items()
    return [name for key, width in fields for name in _column_names(steps.signature, key, width)]


def _column_names(signature: Signature, key: Key, width: int) -> list[str]:
    given = signature.metadata.get(f"{dotted(key)}_names") or ()
    if len(given) == width:
        return list(given)
    return [dotted(key)] if width == 1 else [f"{dotted(key)}[{n}]" for n in range(width)]


def _as_amounts(labels: Sequence[str]) -> list[float] | None:
    """Return labels such as 0, 50 and 100 as numbers, and None for any others."""
    try:
        amounts = [float(label) for label in labels]
    except ValueError:
        return None
    return amounts if all(map(math.isfinite, amounts)) else None


def _clear_slopes(states: Array, actions: Array, changes: Array, *, are_labels: bool) -> Array:
    """Return [actions, observations] slopes of changes on actions, or 0 where they are unclear.

    Only what the state does not explain is compared. The other actions are held still, unless
    they are labels, which exclude each other.
    """
    surprises, outcomes = (one - predict(states, one) for one in (actions, changes))
    block_starts = np.flatnonzero(np.diff(time_blocks(len(states)), prepend=-1))
    clear = np.zeros((actions.shape[1], changes.shape[1]))
    for number, own in enumerate(surprises.T):
        others = surprises[:, :0] if are_labels else np.delete(surprises, number, axis=1)
        push, moved = (one - others @ np.linalg.lstsq(others, one)[0] for one in (own, outcomes))
        if push.var() > _SMALLEST_SHARE * actions[:, number].var() > 0:
            slopes = push @ moved / (push @ push)
            misses = push[:, None] * (moved - push[:, None] * slopes)
            errors = np.linalg.norm(np.add.reduceat(misses, block_starts), axis=0) / (push @ push)
            is_large = np.square(slopes) * push.var() > _SMALLEST_SHARE * changes.var(0)
            clear[number] = slopes * (is_large & (np.abs(slopes) > _CLEAR_ERRORS * errors))
    return clear
