"""The schema: what a log cannot say about itself, and the repairs that data needs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rbtool.data.dataset import Dataset
from rbtool.errors import InputError

Names = tuple[str, ...]
Axes = Literal["steps", "episodes_first", "time_first"]


class UnnamedColumnsError(InputError):
    """A table has no column that is named like one that it needs."""

    def __init__(self, cause: str, fix: str = "", draft: str = "") -> None:
        super().__init__(f"{cause} {fix}".rstrip())
        self.cause = cause
        self.draft = draft
        """The text of a schema file, with a blank for those columns."""


@dataclass(frozen=True)
class Action:
    column: str | None
    """A name or a pattern. None stands for whatever the data calls its action."""
    low: tuple[float, ...] = ()
    """One bound for all of the column's values, or one for each. Likewise `high`."""
    high: tuple[float, ...] = ()
    labels: Names = ()


@dataclass(frozen=True)
class Time:
    column: Names = ()
    """Two columns are a date and a time of day."""
    max_gap: float | None = None
    """In seconds."""
    zone: str | None = None
    format: str | None = None
    day_first: bool | None = None
    unit: str | None = None
    every: float | Literal["row"] | None = None
    """The seconds between the steps that the rows are resampled to. "row" keeps the rows."""
    rewards: Literal["sum", "hold"] | None = None
    """Whether resampling counts each logged reward once, or holds it as a rate."""


@dataclass(frozen=True)
class Long:
    """The columns of a long table, which has a row for each reading of each signal."""

    name: str
    value: str


@dataclass(frozen=True)
class Schema:
    """Each key is None or empty where it was left out. docs/logs.md explains them."""

    observation: Names = ()
    next_observation: Names = ()
    action: tuple[Action, ...] = ()
    normalized_actions: bool | None = None
    action_mask: Names = ()
    next_action_mask: Names = ()
    reward: str | None = None
    episode: Names = ()
    terminated: Names | Literal[False] = ()
    truncated: Names = ()
    done: Names = ()
    not_done: Names = ()
    step: Names = ()
    time: Time | None = None
    missing: Literal["error", "split", "hold"] | None = None
    time_limit: int | None = None
    ends: Literal["truncated", "terminal"] | None = None
    shift_flags: int | None = None
    reset_rows: Literal["drop"] | None = None
    keep: Names = ()
    ignore: Names = ()
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    long: Long | None = None
    axes: Axes | None = None
    effects: dict[str, dict[str, str]] | None = None
    """For an action, the observations that it is known to move "up" or "down"."""
    path: Path | None = field(default=None, compare=False)
    """The file that it was read from."""

    @property
    def period(self) -> float | None:
        """The seconds between steps, where `time.every` asks for resampling."""
        return self.time.every if self.time and self.time.every != "row" else None

    @property
    def holds_readings(self) -> bool:
        """Whether the rows are readings that steps are made from, and not steps themselves."""
        return bool(self.long or self.period)


def load_schema(source: "str | os.PathLike[str] | Mapping[str, Any] | Schema") -> Schema:
    """From a YAML file, or from its content as a dict."""
    from rbtool.logs.keys import parse_schema
    from rbtool.logs.yaml_files import read_schema_file

    if isinstance(source, Schema):
        return source
    if isinstance(source, Mapping):
        return parse_schema(source, None)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return parse_schema(read_schema_file(path), path)
    raise InputError(f"A schema is a YAML file's path or a dict, not a {type(source).__name__}.")


def apply_schema(dataset: Dataset, schema: Schema) -> Dataset:
    """Repair steps that are not a table. Keys that only tables take are refused."""
    from rbtool.logs.repairs import Repaired

    return Repaired(dataset, schema)
