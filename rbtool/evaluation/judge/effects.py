"""What a log shows each action to do, beside what the user knows that it does.

A hidden cause can leave no trace in a log. It may still make an action seem to do the opposite of
what it does, which a person who knows the system sees at once.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch

from rbtool.analysis.checks.determinism import FEWEST_ROWS
from rbtool.analysis.regression import predict, time_blocks
from rbtool.analysis.sample import MOST_ROWS
from rbtool.data.steps import Array
from rbtool.errors import InputError, nearest
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.logs.names import as_amounts
from rbtool.models.bootstrap import Scaling
from rbtool.models.policy import Policy
from rbtool.models.system import Memory
from rbtool.wording import counted, listed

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
    """The first clear effect of each action on each measurement, the strongest first."""

    directions: Directions
    labels: Collection[str]
    """The actions that are labels, each compared with the others of its choice, and no amounts."""
    parts: Mapping[str, int]
    """For each of the actions, the column that it belongs to. A choice's labels share one."""
    delays: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """After how many steps an action's effect on a measurement is clear."""
    followed_steps: int | None = None
    """For how many steps changes were followed. It is 0 if only the reward was, and None if the log
    shows no effects at all."""

    @classmethod
    def learn(cls, steps: JudgedSteps, policy: Policy, memory: Memory) -> Self:
        """Regress the change of each measurement on the actions, in situations that are alike.

        With a memory, their pasts are alike too, and a change is followed for as long as it lasts.
        """
        levers, measurements = _levers(steps), _outcome_names(steps)
        actions = [lever.name for lever in levers]
        labels = {lever.name for lever in levers if lever.is_label}
        parts = {lever.name: lever.part for lever in levers}
        directions: dict[str, dict[str, str]] = {action: {} for action in actions}
        paths = _paths(steps, 1 if steps.is_one_step else 1 + memory.lags)
        if not measurements or paths.shape[1] < FEWEST_ROWS:
            return cls(directions, labels, parts)

        rows = paths[0]
        states, taken, *_ = steps.choices(policy, rows)
        if memory:
            places = steps.in_sequence(rows)
            states = torch.cat([states, memory.of_log(steps.as_system(None))[places].flatten(1)], 1)
        taken = torch.stack(
            [taken[:, one.place] @ taken.new_tensor(one.values) for one in levers], 1
        )
        if steps.is_one_step:
            changes = steps.reward[np.searchsorted(steps.rows, rows), None]
            states = torch.column_stack([states, steps.times(rows)]) if steps.is_dated else states
        else:
            before = steps.measurements(rows)
            after = (steps.measurements(one, successors=True) for one in paths)
            changes = torch.cat([(one - before)[:, : len(measurements)] for one in after], dim=1)
        standardised = (Scaling.of(one)(one).double().numpy() for one in (states, taken, changes))
        weights = steps.randomising_weights(rows).double().numpy()
        slopes = _clear_slopes(*standardised, weights=weights, parts=list(parts.values()))

        delays = {}
        for action, own in zip(actions, slopes.reshape(len(actions), len(paths), -1), strict=True):
            if not steps.is_one_step:  # No action moves the clock, whatever a fit suggests.
                own[:, steps.clock_columns] = 0
            waits = (own != 0).argmax(axis=0)
            first = own[waits, np.arange(len(waits))]
            for column in np.argsort(-np.abs(first))[: np.count_nonzero(first)]:
                directions[action][measurements[column]] = "up" if first[column] > 0 else "down"
                delays[action, measurements[column]] = int(waits[column]) + 1
        return cls(directions, labels, parts, delays, 0 if steps.is_one_step else len(paths))

    def sentences(self) -> list[str]:
        """Return a sentence for each action, with its strongest effects."""
        sentences = []
        for action, moved in self.directions.items():
            parts = [
                f"{verb} {listed(names, _MOST_NAMED)}"
                for way, verb in _VERBS.items()
                if (names := [self._with_delay(action, one) for one in moved if moved[one] == way])
            ]
            does = ", and ".join(parts) or f"has no clear effect{self._where_sought}"
            sentences.append(f"{self._opening(action).capitalize()} {action} {does}.")
        return sentences

    def on(self, names: Collection[str]) -> list[str]:
        """Return each learned effect on one of these measurements, in words."""
        return [
            f"{self._opening(action)} {action} {_VERBS[way]} {name}"
            for action, moved in self.directions.items()
            for name, way in moved.items()
            if name in names
        ]

    def contradictions(self, known: Directions) -> list[str]:
        """Return each learned effect that is the opposite of a known one, in words."""
        return [
            f"{self._opening(action)} {action} {_VERBS[learned]} {name}"
            for action, moved in known.items()
            for name, way in moved.items()
            if (learned := self.directions[action].get(name, way)) != way
        ]

    def bear_out(self, known: Directions) -> bool:
        """Return whether the log clearly shows a known effect for each of the action's columns."""
        confirmed = {
            self.parts[action]
            for action, moved in known.items()
            if moved.items() & self.directions[action].items()
        }
        return confirmed == set(self.parts.values())

    def _with_delay(self, action: str, name: str) -> str:
        delay = self.delays[action, name]
        return name if delay == 1 else f"{name} within {delay} steps"

    @property
    def _where_sought(self) -> str:
        if not self.followed_steps:
            return " on the reward" if self.followed_steps == 0 else ""
        return f" on the observations within {counted(self.followed_steps, 'step')}"

    def _opening(self, action: str) -> str:
        return "choosing" if action in self.labels else "more"


def require_known_names(known: Directions, steps: JudgedSteps) -> None:
    """Refuse stated effects that name an action or a measurement which the policy lacks."""
    moved = [name for names in known.values() for name in names]
    for kind, given, names in (
        ("actions", list(known), [lever.name for lever in _levers(steps)]),
        ("measurements", moved, [*steps.system_names, *_outcome_names(steps)]),
    ):
        if unknown := [name for name in given if name not in names]:
            raise InputError(
                f"The schema's `effects` names '{unknown[0]}', which is not one of the policy's "
                f"{kind}. {nearest(unknown[0], names)}"
            )


class _Lever(NamedTuple):
    """An amount, or one label of a choice. It is the sum of some features times their `values`."""

    name: str
    part: int
    place: slice
    values: Sequence[float]
    is_label: bool = False


def _levers(steps: JudgedSteps) -> list[_Lever]:
    """Return what an action can do. A choice among numbers counts as an amount."""
    levers = []
    for number, (part, place) in enumerate(zip(steps.parts, steps.places, strict=True)):
        if (amounts := as_amounts(labels := part.labels or [])) is not None:
            values = (amounts or range(len(part.options))) if part.options else [1]
            levers.append(_Lever(part.name, number, place, values))
            continue
        for column, label in enumerate(labels, place.start):
            name = f"{part.name}={label}" if part.key else label
            levers.append(_Lever(name, number, slice(column, column + 1), [1], is_label=True))
    return levers


def _outcome_names(steps: JudgedSteps) -> list[str]:
    return ["reward"] if steps.is_one_step else steps.system_names


def _paths(steps: JudgedSteps, length: int) -> Array:
    """Return a sample of [steps, paths] consecutive rows that do not terminate, in time order.

    They are shorter than `length` if most episodes are.
    """
    rows = steps.rows if steps.is_one_step else steps.rows[steps.continues.numpy()]
    goes_on = np.isin(np.arange(steps.count), rows)
    paths = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_ROWS])[None]
    fewest = paths.shape[1] / 2
    while len(paths) < length:
        following = steps.links.next_rows(paths[-1])
        if (is_whole := goes_on[following] & (following != paths[-1])).sum() < fewest:
            break
        paths = np.vstack([paths, following])[:, is_whole]
    return paths


def _clear_slopes(
    states: Array, actions: Array, changes: Array, *, weights: Array, parts: Sequence[int]
) -> Array:
    """Return [actions, observations] slopes of changes on actions, or 0 where they are unclear.

    Only what the state does not explain is compared. The other actions are held still, unless
    they are labels of one of the `parts`, which exclude each other. Each row has a weight.
    """
    usual, roots = predict(states, actions), np.sqrt(weights / weights.mean())[:, None]
    surprises, outcomes = roots * (actions - usual), roots * (changes - predict(states, changes))
    # The weights change which action is usual in a state, so that is taken out once more.
    habits = roots * np.column_stack([np.ones(len(usual)), usual])
    block_starts = np.flatnonzero(np.diff(time_blocks(len(states)), prepend=-1))
    clear = np.zeros((actions.shape[1], changes.shape[1]))
    for number, own in enumerate(surprises.T):
        others = surprises[:, np.not_equal(parts, parts[number])]
        others = np.hstack([others, habits])
        push, moved = (one - others @ np.linalg.lstsq(others, one)[0] for one in (own, outcomes))
        if push.var() > _SMALLEST_SHARE * actions[:, number].var() > 0:
            slopes = push @ moved / (push @ push)
            misses = push[:, None] * (moved - push[:, None] * slopes)
            errors = np.linalg.norm(np.add.reduceat(misses, block_starts), axis=0) / (push @ push)
            is_large = np.square(slopes) * push.var() > _SMALLEST_SHARE * changes.var(0)
            clear[number] = slopes * (is_large & (np.abs(slopes) > _CLEAR_ERRORS * errors))
    return clear
