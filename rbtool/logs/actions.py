"""What a log's actions are: labels, whole-number choices, amounts within bounds, or a mix."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.data.dataset import Problem
from rbtool.data.statistics import MOST_DISTINCT
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.names import label_key, natural_key, visible
from rbtool.logs.schema import ActionSchema
from rbtool.wording import counted, quoted_list, shown

_LEAST_OFFSET = 10
_NUMBER = re.compile(r"[+\-−]?[\d.,' ]+([eE][+-]?\d+)?")  # noqa: RUF001


class Labels:
    """Numbers the labels of a column: those that the schema gives, or else those that are seen."""

    def __init__(self, given: Sequence[str] = ()) -> None:
        self.names, self.are_given = list(given), bool(given)
        self._codes = {label_key(name): code for code, name in enumerate(given)}
        # Where no label is itself a number, a cell may hold a label's position.
        if not any(map(_NUMBER.fullmatch, given)):
            self._codes |= {str(code): code for code in range(len(given))}

    def code(self, text: str) -> float:
        """Return a label's number, or NaN if it is not among the labels."""
        return self._codes.get(label_key(text), math.nan)

    def add(self, text: str) -> None:
        self._codes[label_key(text)] = len(self.names)
        self.names.append(visible(text))

    def sort(self) -> Array:
        """Put labels that were seen in alphabetical order, and return each old code's new one."""
        order = list(range(len(self.names)))
        if not self.are_given:
            order.sort(key=lambda code: natural_key(label_key(self.names[code])))
            self.names = [self.names[code] for code in order]
        return np.argsort(order)


def bounded_space(
    parts: Sequence[tuple[str | None, ActionSchema, int]], shape: tuple[int, ...], dtype: Any
) -> spaces.Box:
    """Return the space that the schema's bounds describe.

    Args:
        parts: For each entry of the schema, its name, itself, and how many values it covers.
    """
    lows, highs = [], []
    for name, entry, width in parts:
        if (count := max(len(entry.low), len(entry.high))) not in (1, width):
            raise InputError(
                f"The schema gives {count} bounds for '{name or 'action'}', which has "
                f"{counted(width, 'value')}. Give one bound for all, or one for each."
            )
        lows.append(np.broadcast_to(entry.low, width))
        highs.append(np.broadcast_to(entry.high, width))
    low, high = (np.concatenate(bounds).astype(dtype).reshape(shape) for bounds in (lows, highs))
    return spaces.Box(low, high, low.shape, np.dtype(dtype).type)


def require_all_bounded(amounts: Mapping[Any, ActionSchema]) -> None:
    """Refuse bounds for only some of an action's amounts. Without any, they are inferred."""
    unbounded = [name or "action" for name, entry in amounts.items() if not entry.low]
    if 0 < len(unbounded) < len(amounts):
        raise InputError(
            f"The schema's `action` bounds only some columns. Give low and high for "
            f"{quoted_list(unbounded)} too, or `labels` for a choice."
        )


def are_choices(low: int, high: int) -> bool:
    """Tell whether whole numbers in this range are choices, unlike setpoints from 60 to 90."""
    is_offset = min(abs(low), abs(high)) >= max(_LEAST_OFFSET, high - low) and low * high > 0
    return not is_offset and max(high, 0) - min(low, 0) < MOST_DISTINCT


def describe_inferred_actions(labels: list[str] | None, is_discrete: bool) -> Problem:
    """Say how actions of words or whole numbers were read, and how a schema changes that."""
    if labels:
        message = (
            f"The actions are labels, numbered from 0 in alphabetical order: "
            f"{quoted_list(labels)}. A schema's `labels` sets the order."
        )
        return Problem("inferred_action_labels", "info", message)
    if is_discrete:
        message = (
            "The actions are whole numbers, and were read as discrete. If they are amounts, give "
            "their `low` and `high` in a schema."
        )
        return Problem("inferred_discrete_actions", "info", message)
    message = (
        "The actions are whole numbers far from 0, and were read as continuous. If they are "
        "choices, list them as `labels` in a schema."
    )
    return Problem("inferred_continuous_actions", "info", message)


def describe_inferred_parts(labels: Mapping[str, list[str]]) -> Problem:
    """Say which of an action's several columns were read as choices, since they hold words."""
    parts = "; ".join(f"{shown(name)}: {quoted_list(own)}" for name, own in labels.items())
    message = (
        f"The action's columns of words are choices, whose labels are numbered from 0 in "
        f"alphabetical order. {parts}. A schema's `labels` sets the order."
    )
    return Problem("inferred_action_labels", "info", message)


def describe_possible_switches(columns: Sequence[str]) -> Problem:
    message = (
        f"The action has only 0 and 1 in {quoted_list(columns)}, which was read as an amount, so a "
        "policy may give fractions there. For a switch, list its two `labels` in a schema."
    )
    return Problem("inferred_continuous_actions", "info", message)
