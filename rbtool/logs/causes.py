"""What a schema says of causes: the outside `inputs`, and a `propensity` or a `planned_action`.

Tables and other data share these rules. An input that is observed changes no step, so whoever needs
to know of it asks `observed_inputs`.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    END_KEYS,
    INPUTS,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    PLANNED_ACTION,
    PROPENSITY,
    REWARD,
    Array,
    Key,
    Steps,
    count_rows,
    dotted,
    fields_under,
    is_under,
)
from rbtool.errors import InputError
from rbtool.logs.names import Header
from rbtool.logs.row_arrays import are_finite, require_finite
from rbtool.logs.schema import CHANCE_KEYS, Schema
from rbtool.wording import counted

_POSITION = re.compile(r"\[\d+\]$")
_MOST_NAMED_VALUES = 1000
_ROUNDING = 1e-6
_NO_INPUTS = {
    ACTION: "action",
    REWARD: "reward",
    PROPENSITY: "propensity",
    PLANNED_ACTION: "planned action",
    **dict.fromkeys((ACTION_MASK, ("next", *ACTION_MASK)), "action mask"),
    **dict.fromkeys((*END_KEYS, MISSING), "end flag"),
    NEXT_OBSERVATION: "next observation",
}
"""The fields that cannot be outside inputs, each with its name in a message."""


def observed_inputs(inputs: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the positions of the observation's columns that a schema's `inputs` names.

    Args:
        names: What each column is called, such as `temp`, `obs[4]` or `observation[0]`. An input
            may also name a whole vector, as `obs` does. One that names none of these is skipped.
    """
    vectors = [_POSITION.sub("", name) for name in names]
    header = Header("The observation", list(dict.fromkeys([*names, *vectors])))
    named = {name for pattern in inputs for name in header.matching(pattern)}
    return [place for place, pair in enumerate(zip(names, vectors, strict=True)) if named & {*pair}]


def column_names(key: Key, shape: Sequence[int], recorded: Sequence[str] | None) -> list[str]:
    """Name each value of a field, by the `recorded` observation names if they are its own.

    The values of a picture get no names.
    """
    width = math.prod(shape)
    if key == OBSERVATION and recorded and len(recorded) == width:
        return list(recorded)
    if width == 1:
        return [dotted(key)]
    return [f"{dotted(key)}[{n}]" for n in range(width)] if width <= _MOST_NAMED_VALUES else []


def not_an_input_error(name: str, role: str, source: object) -> InputError:
    return InputError(
        f"The schema's `inputs` names '{name}', which is the {role} in {source}. An input is what "
        "the actions do not change, such as the weather or a price. Take it out of `inputs`."
    )


def continuous_actions_error(source: object) -> InputError:
    return InputError(
        f"The schema's `propensity` is the chance of a discrete action, and the actions of "
        f"{source} are continuous. Give their `planned_action` instead, or if they are choices, "
        "list their `labels`."
    )


def mixed_actions_error(key: str, source: object) -> InputError:
    kind = "one discrete choice" if key == "propensity" else "continuous amounts alone"
    return InputError(
        f"`{key}` is for an action of {kind}, and that of {source} has several parts with a "
        "choice among them. Remove it."
    )


def require_fitting_plan(planned: int, taken: int, source: object, *, is_discrete: bool) -> None:
    """Refuse a plan of so many values, unless the action is continuous and has as many."""
    if is_discrete:
        raise InputError(
            f"`planned_action` is for continuous actions, and those of {source} are discrete. Give "
            "their `propensity` instead, or if they are amounts, their `low` and `high`."
        )
    if planned != taken:
        raise InputError(
            f"`planned_action` has {counted(planned, 'value')} in each step of {source}, and the "
            f"action has {taken}. Name one for each of the action's, in the same order."
        )


def as_propensities(values: Array, place: Callable[[int], str]) -> Array:
    """Return some steps' propensities as [rows, 1], and refuse one that is no chance above 0."""
    chances = values.reshape(-1).astype(np.float64)
    is_wrong = ~((chances > 0) & (chances <= 1 + _ROUNDING))
    if is_wrong.any():
        # A log-probability of 0 is a sure action, so a negative value tells the cause better.
        row = int((chances < 0 if (chances < 0).any() else is_wrong).argmax())
        raise InputError(
            f"{place(row)}: the propensity {chances[row]:g} is not above 0 and at most 1. "
            f"{_likely_cause(chances[row])}"
        )
    return chances.clip(np.finfo(np.float32).tiny, 1).astype(np.float32)[:, None]


def _likely_cause(chance: float) -> str:
    if not math.isfinite(chance):
        return "Correct it, or drop such steps with `missing: split` in the schema."
    if chance < 0:
        return "If it is a log-probability, give its exponential."
    if chance > 1:
        return "If it is a percentage, divide it by 100, and if it is a weight, give its inverse."
    return "An action that was taken had some chance. Give the logged action's, with enough digits."


class CauseFields:
    """The schema's `inputs`, `propensity` and `planned_action`, for data that is no table.

    Each becomes a copy of the field that it names.

    Args:
        first: The data's first chunk.
        fields: The names by which a schema may refer to its fields.
    """

    def __init__(
        self,
        schema: Schema,
        first: Steps,
        fields: Mapping[str, Key],
        metadata: Metadata,
        path: Path,
    ) -> None:
        self._path, self._first, self._fields = path, first, fields
        is_plain = isinstance(metadata.action_space, spaces.Box | spaces.Discrete | None)
        for chance in (key for key in CHANCE_KEYS if getattr(schema, key)):
            if not is_plain or fields_under(first, ACTION).keys() - {()}:
                raise mixed_actions_error(chance, path)
        self._propensity = self._find_propensity(schema.propensity, metadata.action_space)
        self._plan = self._find_plan(schema.planned_action, metadata.action_space)
        self._inputs = self._find_inputs(schema.inputs, metadata)
        # A propensity or a plan is never held, since another action's would be wrong.
        keys = list(self._inputs)
        if schema.missing == "split":
            keys += filter(None, [self._propensity, *self._plan])
        self.keys = [key for key in keys if first[key].dtype.kind == "f"]
        """The fields to which the schema's `missing` applies."""

    def fields(self, steps: Steps, place: Callable[[int], str]) -> Steps:
        added = {}
        if self._propensity:
            added[PROPENSITY] = as_propensities(steps[self._propensity], place)
        if self._plan:
            plan = np.hstack([steps[key].reshape(count_rows(steps), -1) for key in self._plan])
            if not (is_finite := are_finite(plan)).all():
                raise InputError(
                    f"{place(int(is_finite.argmin()))}: the planned action holds NaN or infinity. "
                    "Correct it, or drop such steps with `missing: split` in the schema."
                )
            dtype = np.result_type(steps[ACTION], np.float32)
            added[PLANNED_ACTION] = plan.astype(dtype).reshape(steps[ACTION].shape)
        for key in self._inputs:
            values = steps[key].reshape(count_rows(steps), -1)
            require_finite(values, key, place)
            values = values.astype(np.result_type(values, np.float32))
            own = key[len(INPUTS) :] if is_under(key, INPUTS) and key != INPUTS else key
            for column, name in enumerate(column_names(own, values.shape[1:], None)):
                added[*INPUTS, name] = values[:, [column]]
        return added

    def _find_propensity(self, name: str | None, space: Space | None) -> Key | None:
        if name is None:
            return None
        found = Header(self._path, list(self._fields)).require("propensity", [name])
        key, *others = dict.fromkeys(self._fields[one] for one in found)
        if others or not self._can_serve(key, PROPENSITY) or self._first[key][0].size != 1:
            raise InputError(
                f"The schema's `propensity` names '{name}' of {self._path}. Name a field of its "
                "own, with one number in each step: the chance of the action that was taken."
            )
        if not self._is_discrete(space):
            raise continuous_actions_error(self._path)
        return key

    def _find_plan(self, patterns: Sequence[str], space: Space | None) -> list[Key]:
        found = Header(self._path, list(self._fields)).require("planned_action", patterns)
        for name in found:
            if not self._can_serve(self._fields[name], PLANNED_ACTION):
                raise InputError(
                    f"The schema's `planned_action` names '{name}' of {self._path}. Name a field "
                    "of its own, with the numbers that were wanted before jitter was added."
                )
        if keys := list(dict.fromkeys(self._fields[name] for name in found)):
            planned = sum(self._first[key][0].size for key in keys)
            taken = self._first[ACTION][0].size if ACTION in self._first else 0
            require_fitting_plan(planned, taken, self._path, is_discrete=self._is_discrete(space))
        return keys

    def _can_serve(self, key: Key, role: Key) -> bool:
        """Return whether a field holds numbers, and has no other role."""
        has_role = key != role and any(is_under(key, root) for root in (*_NO_INPUTS, OBSERVATION))
        return not has_role and self._first[key].dtype.kind in "iuf"

    def _is_discrete(self, space: Space | None) -> bool:
        actions = self._first.get(ACTION)
        are_whole = actions is not None and actions[0].size == 1 and actions.dtype.kind in "biu"
        return are_whole if space is None else isinstance(space, spaces.Discrete)

    def _find_inputs(self, patterns: Sequence[str], metadata: Metadata) -> list[Key]:
        """Return the fields that are named and are not observed."""
        first, recorded = self._first, metadata.observation_names
        observed = [
            name
            for key, rows in first.items()
            if is_under(key, OBSERVATION)
            for name in column_names(key, rows.shape[1:], recorded)
        ]
        fields = dict.fromkeys(metadata.action_names or (), ACTION)
        fields |= {dotted(key): ACTION + key for key in fields_under(first, ACTION) if key}
        fields |= {
            name: key for name, key in self._fields.items() if not is_under(key, OBSERVATION)
        }
        header = Header(self._path, list(dict.fromkeys([*observed, *fields])))
        keys = []
        for pattern in patterns:
            is_observed = observed_inputs([pattern], observed)
            found = header.matching(pattern) if is_observed else header.require("inputs", [pattern])
            for name in (name for name in found if name not in observed):
                if not (is_observed and is_under(fields[name], NEXT_OBSERVATION)):
                    self._require_input(name, fields[name])
                    keys.append(fields[name])
        return list(dict.fromkeys(keys))

    def _require_input(self, name: str, key: Key) -> None:
        plan = dict.fromkeys(self._plan, "planned action")
        for root, role in (*_NO_INPUTS.items(), *plan.items(), (self._propensity, "propensity")):
            if root and is_under(key, root):
                raise not_an_input_error(name, role, self._path)
        rows = self._first[key]
        if rows.dtype.kind not in "biuf" or not column_names(key, rows.shape[1:], None):
            raise InputError(
                f"The input '{name}' of {self._path} is not a number, or a few, in each step. Take "
                "it out of `inputs`."
            )
