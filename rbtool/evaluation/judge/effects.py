"""What a log shows each action to do, beside what the user knows that it does.

A hidden cause can leave no trace in a log. It may still make an action seem to do the opposite of
what it does, which a person who knows the system sees at once.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from gymnasium import spaces

from rbtool.analysis.checks.determinism import FEWEST_ROWS
from rbtool.analysis.regression import predict, time_blocks
from rbtool.analysis.sample import MOST_ROWS
from rbtool.data.steps import ACTION, Array, Key, dotted
from rbtool.errors import InputError, nearest
from rbtool.evaluation.judge.estimator import Scaling
from rbtool.evaluation.judge.logged import Log
from rbtool.models.policy import Policy
from rbtool.wording import listed

Directions: TypeAlias = Mapping[str, Mapping[str, str]]
"""For each action, the observations that it moves, each "up" or "down"."""

CONDITION = "A verdict holds only if nothing that the log leaves out drove the actions."
_VERBS = {"up": "raises", "down": "lowers"}
_CLEAR_ERRORS = 4
"""How many standard errors an effect must be from 0."""
_SMALLEST_SHARE = 1e-3
"""Of a variance, the least that is more than the error of a fit."""
_MOST_NAMED = 3


@dataclass(frozen=True)
class Effects:
    directions: Directions
    """The clear effects within one step, the strongest first."""
    opening: str
    """Either "more", or "choosing" for labels, each of which is compared with the others."""

    @classmethod
    def learn(cls, log: Log, policy: Policy, known: Directions) -> Self:
        """Learn the effects, after checking the names in the `known` ones."""
        labels = policy.metadata.get("action_labels")
        amounts = _as_amounts(labels or [])
        is_discrete = isinstance(policy.action_space, spaces.Discrete)
        size = 1 if is_discrete else policy.actions.size
        are_labels = amounts is None
        actions = labels if labels and are_labels else _names(policy, ACTION, size)
        observations = [
            name for key, width in log.measured.items() for name in _names(policy, key, width)
        ]
        _require_names(known, actions, observations)

        directions: dict[str, dict[str, str]] = {action: {} for action in actions}
        rows = log.rows[log.continues.numpy()]
        if observations and len(rows) >= FEWEST_ROWS:
            rows = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_ROWS])
            choices = log.choices(policy, rows)
            taken = choices.logged
            if is_discrete and not are_labels:
                taken = taken @ taken.new_tensor(amounts or range(taken.shape[1]))[:, None]
            change = log.measurements(rows, successors=True) - log.measurements(rows)
            parts = (
                Scaling.of(one)(one).double().numpy() for one in (choices.state, taken, change)
            )
            for action, row in zip(actions, _strengths(*parts, apart=are_labels), strict=True):
                for column in np.argsort(-np.abs(row))[: np.count_nonzero(row)]:
                    directions[action][observations[column]] = "up" if row[column] > 0 else "down"
        return cls(directions, "choosing" if are_labels else "more")

    def sentences(self) -> list[str]:
        """Return a sentence for each action, with its strongest effects."""
        sentences = []
        for action, moved in self.directions.items():
            groups = {verb: [n for n in moved if moved[n] == way] for way, verb in _VERBS.items()}
            parts = [
                f"{verb} {listed(names, _MOST_NAMED)}" for verb, names in groups.items() if names
            ]
            does = ", and ".join(parts) or "has no clear effect on the next observation"
            sentences.append(f"{self.opening.capitalize()} {action} {does}.")
        return sentences

    def contradictions(self, known: Directions) -> Iterator[str]:
        """Yield each learned effect that is the opposite of a known one, in words."""
        for action, moved in known.items():
            for name, way in moved.items():
                if (learned := self.directions[action].get(name, way)) != way:
                    yield f"{self.opening} {action} {_VERBS[learned]} {name}"


def _as_amounts(labels: list[str]) -> list[float] | None:
    """Return labels such as 0, 50 and 100 as numbers, and None for any others."""
    try:
        amounts = [float(label) for label in labels]
    except ValueError:
        return None
    return amounts if all(map(math.isfinite, amounts)) else None


def _names(policy: Policy, key: Key, size: int) -> list[str]:
    given = policy.metadata.get(f"{dotted(key)}_names") or ()
    if len(given) == size:
        return list(given)
    return [dotted(key) + f"[{number}]" * (size > 1) for number in range(size)]


def _require_names(known: Directions, actions: list[str], observations: list[str]) -> None:
    moved = [name for names in known.values() for name in names]
    for given, names, kind in ((known, actions, "actions"), (moved, observations, "measurements")):
        if unknown := [name for name in given if name not in names]:
            raise InputError(
                f"The schema's `effects` names '{unknown[0]}', which is not one of the policy's "
                f"{kind}. {nearest(unknown[0], names)}"
            )


def _strengths(states: Array, actions: Array, changes: Array, *, apart: bool) -> Array:
    """Return [actions, observations] slopes of changes on actions, or 0 where they are unclear.

    Only what the state does not explain is compared. Unless they are taken `apart`, the other
    actions are held still.
    """
    surprises, outcomes = (one - predict(states, one) for one in (actions, changes))
    block_starts = np.flatnonzero(np.diff(time_blocks(len(states)), prepend=-1))
    strengths = np.zeros((actions.shape[1], changes.shape[1]))
    for number, own in enumerate(surprises.T):
        others = surprises[:, :0] if apart else np.delete(surprises, number, axis=1)
        push, moved = (one - others @ np.linalg.lstsq(others, one)[0] for one in (own, outcomes))
        if push.var() > _SMALLEST_SHARE * actions[:, number].var() > 0:
            slopes = push @ moved / (push @ push)
            misses = push[:, None] * (moved - push[:, None] * slopes)
            errors = np.linalg.norm(np.add.reduceat(misses, block_starts), axis=0) / (push @ push)
            is_large = np.square(slopes) * push.var() > _SMALLEST_SHARE * changes.var(0)
            strengths[number] = slopes * (is_large & (np.abs(slopes) > _CLEAR_ERRORS * errors))
    return strengths
