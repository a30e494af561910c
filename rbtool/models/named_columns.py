"""Reading what a user passes to a policy by name: a table, a Series, a dict or a record."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rbtool.errors import InputError
from rbtool.logs.names import (
    EMPTY_AMONG_NUMBERS,
    FALSE_WORDS,
    FAULTS_AMONG_NUMBERS,
    TRUE_WORDS,
    label_key,
)
from rbtool.wording import listed, shown

ComputeColumns: TypeAlias = Callable[[Collection[str], Callable[[str], Any]], Mapping[str, Any]]
"""Makes columns of numbers from given ones. It gets their names, and a function that reads one."""

_NUMBER_OF_WORD = (
    dict.fromkeys(TRUE_WORDS, 1.0)
    | dict.fromkeys(FALSE_WORDS, 0.0)
    | dict.fromkeys([*EMPTY_AMONG_NUMBERS, *FAULTS_AMONG_NUMBERS], np.nan)
)
"""A log's flags, gaps and faults are read as they were in training."""


def in_column_order(
    observation: Any,
    names: Sequence[str],
    refusals: list[InputError],
    what: str = "observation",
    compute: ComputeColumns | None = None,
) -> Any:
    """Return named columns as an array with `names` along its last axis, and other input as is.

    Args:
        refusals: Gains an error for a word in a column of numbers, which becomes NaN.
    """
    if isinstance(observation, list | tuple) and observation and _labels(observation[0], names):
        return [in_column_order(row, names, refusals, what, compute) for row in observation]
    if not (labels := _labels(observation, names)):
        return observation

    def column(name: str) -> Any:
        if len(labels[name]) > 1:
            raise InputError(f"The {what} has several columns named {name}. Keep one.")
        return observation[labels[name][0]]

    given = dict(compute(labels, column)) if compute else {}
    known = labels.keys() | given.keys()
    # The names of a column that holds vectors are "pos[0]", "pos[1]" and so on.
    sources = {name: name if name in known else re.sub(r"\[\d+\]$", "", name) for name in names}
    if missing := [name for name, source in sources.items() if source not in known]:
        raise InputError(
            f"The {what} lacks {listed(missing)}. The policy takes the columns "
            f"{listed(names, 20)}, and was given {listed(list(labels), 20)}."
        )
    for source in dict.fromkeys(one for one in sources.values() if one not in given):
        given[source] = _column_numbers(column(source), source, refusals)
    try:
        columns = []
        for name, source in sources.items():
            position = name.removeprefix(source).strip("[]")
            columns.append(given[source][..., int(position)] if position else given[source])
        are_tensors = all(isinstance(column, Tensor) for column in columns)
        return torch.stack(columns, -1) if are_tensors else np.stack(columns, -1)
    except (IndexError, ValueError, RuntimeError):
        shapes = [f"{name} {list(values.shape)}" for name, values in given.items()]
        raise InputError(
            f"The columns have the shapes {listed(shapes)}. Give each of {listed(names)} one value "
            f"for each {what}."
        ) from None


def _labels(observation: Any, names: Sequence[str]) -> dict[str, list[Any]]:
    """Return the labels of a table, a Series, a dict or a structured array, by their text."""
    if isinstance(observation, Tensor):
        return {}
    if isinstance(observation, np.ndarray | np.void):
        found = list(observation.dtype.names or ())
    elif hasattr(observation, "keys"):
        found = list(observation.keys())
    else:  # The tables of pyarrow and polars have no `keys`.
        found = list(getattr(observation, "column_names", getattr(observation, "columns", ())))
    labels: dict[str, list[Any]] = {}
    for label in found:
        labels.setdefault(str(label), []).append(label)
    # pandas numbers the columns of a plain array, which then has only its order to go by.
    is_numbered = found == list(range(len(found))) and not labels.keys() >= set(names)
    return {} if is_numbered else labels


def _column_numbers(column: Any, name: str, refusals: list[InputError]) -> Any:
    if isinstance(column, Tensor):
        return column
    with suppress(ValueError, TypeError):
        values = np.asarray(column)
        values = np.array(values.tolist()) if values.dtype.hasobject else values
        if values.dtype.kind in "biuf":
            return values
    cells = np.asarray(column, object)
    numbers = list(map(_cell_number, cells.ravel()))
    if None in numbers:
        refusals.append(
            InputError(
                f"The column {name} holds {shown(str(cells.flat[numbers.index(None)]))}, which is "
                "not a number, and the column is no category of the policy. Give numbers, with "
                "NaN for a gap, or flags such as on and off."
            )
        )
    return np.array(numbers, np.float64).reshape(cells.shape)


def _cell_number(cell: Any) -> float | None:
    """One fault in a column makes pandas read all its numbers as text, so those count too."""
    with suppress(ValueError, TypeError):
        return float(cell)
    return _NUMBER_OF_WORD.get(label_key("" if cell is None else str(cell)))
