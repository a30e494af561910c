"""Finding what a model of a system must read besides the present state and action.

A first model reads only those two. Its errors on held-out steps then show what it lacks: a memory,
if the past predicts them, or the time, if the system drifts. Columns that nothing in the system
predicts are outside inputs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from rbtool.models.bootstrap import group_products, solve_ridge
from rbtool.models.system import NO_MEMORY, Memory, SystemSteps

_LAGS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_SPANS = (4, 16, 64, 256)
_MOST_REMEMBERED = 136
"""The most numbers that a memory may hold."""
_WORTH_READING = 0.01
"""The share of some column's held-out error that a memory, or the time, must take away."""
_NEGLIGIBLE = 5e-4
"""A smaller share of the variance of a column's change is not worth predicting."""
_NOISY = 0.05
_FEW_ACTIONS = 4
_AS_GOOD = 0.003
_UNLIKE = 0.01
"""The share of a change's variance by which episodes may differ, in a system without noise."""
_SAMPLED_ROWS = 20_000
_SLOW_SHARE, _COSTLY = 0.001, 0.1
"""A slow column takes this share of the log to forget its value. A costly one, if shifted by its
deviation, moves the reward by this share of the reward's."""
_NO_INFLUENCE = 0.001
"""An input's error may fall by this share, beyond chance, once the system is known."""
_NO_INFLUENCE_ON_JUMPS = 0.03
"""The same for a setpoint. The state shows how long it has held, and so hints at the next jump."""


@dataclass(frozen=True)
class Structure:
    """What a simulator reads besides the present state and action."""

    memory: Memory = NO_MEMORY
    inputs: tuple[int, ...] = ()
    """The state's columns that do not follow from the actions, and are replayed from the log."""
    drifts: bool = False
    """Whether the system changes over the log."""


class HeldOutErrors(NamedTuple):
    """By how much each member of an ensemble misses steps that it has not seen."""

    rows: Tensor
    member: Tensor
    errors: Tensor
    """These are [rows, columns], as shares of the columns' usual sizes."""
    slack: Tensor
    """How much of each column's mean squared error may be only the fit's own fault."""

    @classmethod
    def of(cls, predict: Callable[[Tensor], Tensor], targets: Tensor, rows: Tensor) -> Self:
        """Test an ensemble on the [members, count] rows that each has not seen.

        Args:
            predict: Gives each member's prediction of the targets at its own row numbers.
        """
        members, count = rows.shape
        errors = (targets[rows] - predict(rows)).flatten(0, 1)
        shared = predict(rows[:, ::members].flatten().expand(members, -1))
        member = torch.arange(members).repeat_interleave(count)
        return cls(rows.flatten(), member, errors, 3 * shared.var(dim=0).mean(dim=0))

    def only(self, columns: Sequence[int]) -> Self:
        kept = list(columns)
        return self._replace(errors=self.errors[:, kept], slack=self.slack[kept])


def find_structure(
    steps: SystemSteps,
    first: HeldOutErrors,
    known_inputs: Sequence[int],
    influenced: Sequence[int],
) -> Structure:
    """Return the structure of a system, given the errors of a model that has none.

    Args:
        first: Has a column for the change of each of the state's, and any more for rewards.
        influenced: Columns that are known to be no inputs.
    """
    inputs = _find_inputs(steps, first, known_inputs, influenced)
    first = first.only([column for column in range(first.errors.shape[1]) if column not in inputs])
    present = _present(steps)
    memory = choose_memory(steps, present, first)

    if not steps.may_drift:
        return Structure(memory, tuple(inputs))
    known = torch.cat([present, memory.of_log(steps).flatten(1)], dim=1)[first.rows]
    changing = torch.cat([known, steps.time[first.rows, None] * known], dim=1)
    regression, size = _Regression(changing, first), known.shape[1]
    without, with_time = (regression.held_out_error(range(n * size)) for n in (1, 2))
    return Structure(memory, tuple(inputs), _helps(without, with_time, first))


def choose_memory(steps: SystemSteps, present: Tensor, first: HeldOutErrors) -> Memory:
    """Return the smallest memory that best predicts the errors of a model that has none.

    Args:
        present: What that model reads at each row, with a column of ones.
    """
    width, known = steps.last_moves.shape[1], present.shape[1]
    choices = [Memory(lags, spans) for lags in _LAGS for spans in ((), _SPANS[:2], _SPANS)]
    fitting = [one for one in choices[1:] if len(one) * width <= _MOST_REMEMBERED]
    choices = sorted([choices[0], *fitting], key=len)
    whole = Memory(max(one.lags for one in choices), max(one.spans for one in choices))
    held = whole.of_log(steps)[first.rows].flatten(1)
    regression = _Regression(torch.cat([present[first.rows], held], dim=1), first)
    places = known + torch.arange(len(whole) * width).view(-1, width)

    def error(memory: Memory) -> Tensor:
        own = places[whole.slots_of(memory)].flatten().tolist()
        return regression.held_out_error([*range(known), *own])

    without, errors = error(NO_MEMORY), torch.stack([error(one) for one in choices])
    if not _helps(without, errors.amin(dim=0), first):
        return NO_MEMORY
    least = errors.amin(dim=0)
    excess = ((errors - least) / (least.clamp(min=_NOISY) + first.slack)).amax(dim=1)
    good = [one for one, own in zip(choices, excess, strict=True) if own <= excess.min() + _AS_GOOD]
    # Under noise, what is slow hardly shows within a step, yet it decides where a system settles.
    slowest = [one for one in good if one.lags == good[0].lags][-1]
    # But the average use of each of many actions would only lead a fit astray.
    return slowest if least.max() > _NOISY and steps.action.shape[1] <= _FEW_ACTIONS else good[0]


def long_memory(steps: SystemSteps) -> Memory:
    """Return a small memory that reaches far back if it can, to test what the past predicts."""
    memory = Memory(2, _SPANS)
    return memory if len(memory) * steps.last_moves.shape[1] <= _MOST_REMEMBERED else Memory(1)


def _helps(without: Tensor, with_more: Tensor, first: HeldOutErrors) -> bool:
    """Return whether some column's error falls by more than further training might bring."""
    needed = _WORTH_READING * without + first.slack + _NEGLIGIBLE
    return bool((without - with_more > needed).any())


def _present(steps: SystemSteps) -> Tensor:
    return torch.cat([torch.ones(len(steps), 1), steps.scaling(steps.state), steps.action], dim=1)


def _find_inputs(
    steps: SystemSteps, first: HeldOutErrors, known: Sequence[int], influenced: Sequence[int]
) -> list[int]:
    """Return the columns whose changes only their own past and that of other inputs predict.

    Replaying a column that the actions do move would hide what they do. Simulating an input is
    only less exact. So any sign of an influence counts.
    """
    rows, columns = first.rows, steps.state.shape[1]
    levels = torch.cat([steps.scaling(steps.state), steps.action], dim=1)
    held = torch.cat([levels[:, None], long_memory(steps).of_log(steps)], dim=1)[rows]
    changes = steps.changes[rows].float()
    features = torch.cat([torch.ones(len(rows), 1), held.flatten(1)], dim=1)
    regression = _Regression(features, first._replace(errors=changes))
    places = 1 + torch.arange(held[0].numel()).view(held.shape[1:])

    with_system = regression.fitted_error(range(features.shape[1]))
    by_network = first.errors[:, :columns].square().mean(dim=0)
    are_setpoints = _are_setpoints(changes, steps)
    harmless = torch.where(are_setpoints, _NO_INFLUENCE_ON_JUMPS, _NO_INFLUENCE)
    harmless[list(known)] = math.inf
    moving = changes.any(dim=0).nonzero()[:, 0].tolist()
    costly = (_may_hide_costs(steps) & ~are_setpoints).nonzero()[:, 0].tolist()
    # A category's flags are replayed all together or not at all, even those that never change.
    moving += [one for flags in steps.categories if {*flags} & {*moving} for one in flags]
    inputs = _whole_categories(sorted({*moving} - {*influenced, *costly} | {*known}), steps)
    while inputs:
        alone = regression.fitted_error([0, *places[:, inputs].flatten().tolist()])
        added = len(places) * (levels.shape[1] - len(inputs))
        chance = (added + 3 * math.sqrt(2 * added)) / len(rows)
        is_free = torch.minimum(with_system, by_network) >= (1 - chance - harmless) * alone
        is_free |= ~changes.any(dim=0)
        if is_free[inputs].all():
            break
        inputs = _whole_categories([one for one in inputs if is_free[one]], steps)
    # If the actions are not seen to move anything, the log may just be too short to show it.
    return sorted(known) if {*moving} <= {*inputs} else inputs


def _whole_categories(columns: list[int], steps: SystemSteps) -> list[int]:
    """Return the columns, without the flags of any category that they hold only a part of."""
    broken = {one for flags in steps.categories if not {*flags} <= {*columns} for one in flags}
    return [one for one in columns if one not in broken]


def _may_hide_costs(steps: SystemSteps) -> Tensor:
    """Return which columns the reward reads, and are too slow for the log to rule out an influence.

    Wear is such a column. A simulator keeps its doubt about what moves it, and a replay would not.
    """
    rows = steps.continues.nonzero()[:, 0]
    rows = rows[:: 1 + len(rows) // _SAMPLED_ROWS]
    state, action, successor = steps.state[rows], steps.action[rows], steps.successor[rows]
    if formula := steps.formula:
        previous, shifts = steps.previous(rows), steps.scaling.std.diag()
        usual = formula(state, action, successor, previous)
        moved = [
            formula(state + one, action, successor + one, previous + padded) - usual
            for one, padded in zip(shifts, pad(shifts, (0, action.shape[1])), strict=True)
        ]
        slopes = torch.stack(moved).abs().mean(dim=1)
    else:
        parts = [
            _present(steps)[rows],
            steps.move(state, action, successor),
            steps.reward[rows, None],
        ]
        values = torch.cat(parts, dim=1).double()
        slopes = solve_ridge(values.T @ values, values.shape[1] - 1)[
            1 : 1 + state.shape[1], 0
        ].abs()
    steps_to_forget = 2 * (steps.scaling.std / steps.usual_change).square()
    is_slow = steps_to_forget > _SLOW_SHARE * len(steps)
    return is_slow & (slopes > _COSTLY * steps.reward[rows].std())


def differs_by_episode(steps: SystemSteps, found: HeldOutErrors) -> bool:
    """Return whether some episodes respond more strongly than others, as unlike machines do.

    Args:
        found: A simulator's errors, whose first columns are those of the state's change.
    """
    columns = steps.state.shape[1]
    errors = found.errors[:, :columns]
    predicted = steps.changes[found.rows].float() - errors
    episode = steps.is_first.cumsum(dim=0)[found.rows]

    def by_episode(values: Tensor) -> Tensor:
        return values.new_zeros(int(episode.max()) + 1, columns).index_add_(0, episode, values)

    # Each step's product with itself is left out, since that is large by chance alone.
    agreements = by_episode(errors * predicted).square() - by_episode((errors * predicted).square())
    gain = (agreements / by_episode(predicted.square()).clamp(min=1e-6)).sum(dim=0) / len(errors)
    return bool(
        (gain > _UNLIKE * (1 + 5 * errors.square().mean(dim=0)) + found.slack[:columns]).any()
    )


def _are_setpoints(changes: Tensor, steps: SystemSteps) -> Tensor:
    """Return which columns nearly always hold still, and otherwise jump far, to any value."""
    sizes = (changes * steps.usual_change / steps.scaling.std).abs()
    jumps = (sizes > 0).sum(dim=0)
    return (jumps < 0.05 * len(sizes)) & (sizes.sum(dim=0) > 0.5 * jumps) & ~steps.has_few_values


class _Regression:
    """Linear fits of some errors, on any choice of the features, from one pass over the rows."""

    _ROUNDING = 1e-6

    def __init__(self, features: Tensor, targets: HeldOutErrors) -> None:
        size = features.square().mean(dim=0).sqrt().clamp(min=1e-6)
        values = torch.cat([features / size, targets.errors], dim=1)
        weight = torch.full((len(values),), 1 / len(values))
        self._by_member = group_products(values, targets.member, weight)
        self._targets = list(range(features.shape[1], values.shape[1]))

    def held_out_error(self, features: Sequence[int]) -> Tensor:
        """Return each column's mean squared error, with each member's rows left out in turn."""
        own = self._products(features)
        return self._error(own.sum(dim=0) - own, own, len(features))

    def fitted_error(self, features: Sequence[int]) -> Tensor:
        whole = self._products(features).sum(dim=0, keepdim=True)
        return self._error(whole, whole, len(features))

    def _products(self, features: Sequence[int]) -> Tensor:
        chosen = [*features, *self._targets]
        return self._by_member[:, chosen][:, :, chosen]

    def _error(self, fitted: Tensor, tested: Tensor, features: int) -> Tensor:
        minus_one = -torch.eye(len(self._targets)).expand(len(fitted), -1, -1)
        misses = torch.cat([solve_ridge(fitted, features), minus_one], dim=1)
        return (misses * (tested @ misses)).sum(dim=(0, 1)).clamp(min=0) + self._ROUNDING
