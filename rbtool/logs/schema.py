"""The schema: what a log cannot say about itself, and the repairs that other data needs.

docs/logs.md and docs/plant-files.md explain each key. This file has the types of the keys' values,
then the schema and its sections, and then the reading of its YAML file.
"""

import codecs
import math
import os
import re
import zoneinfo
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from numbers import Real
from pathlib import Path, PurePath
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

import yaml
from pydantic import AfterValidator, BeforeValidator

from rbtool.data.damage import DECODING_ERRORS
from rbtool.data.metadata import ClockPart
from rbtool.errors import InputError, nearest, one_line
from rbtool.logs.names import label_key
from rbtool.options import (
    Count,
    Finite,
    OptionError,
    Options,
    Positive,
    PositiveOrZero,
    Wanted,
    Whole,
)

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
CHANCE_KEYS = ("propensity", "planned_action")
"""The keys with which a log records its own randomisation. Their values belong to one action."""
_DURATION_KEYS = ("max_gap", "every", "max_age", "max_outage", "delay")
_UNIT_WORDS = {"sec": "s", "second": "s", "m": "min", "minute": "min", "hr": "h", "hour": "h"}
_UNIT_WORDS |= {"day": "d", "millisecond": "ms"}
_AMOUNT = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]+)\s*")


class UnnamedColumnsError(InputError):
    """A table cannot be read until a schema names some of its columns."""

    def __init__(self, cause: str, fix: str = "", draft: str = "") -> None:
        super().__init__(f"{cause} {fix}".rstrip())
        self.cause = cause
        self.draft = draft
        """The text of a schema file, with a blank for those columns."""


def duration_text(seconds: float) -> str:
    """Spell a duration as a schema does, such as 15min."""
    unit = next((unit for unit in ("d", "h", "min") if seconds % SECONDS[unit] == 0), "s")
    return f"{seconds / SECONDS[unit]:.12g}{unit}"


def _to_text(value: Any) -> Any:
    is_printable = isinstance(value, str | Real) and not isinstance(value, bool)
    return str(value).strip() if is_printable else value


def _to_number(value: Any) -> Any:
    """Read a number that a YAML file gave as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _to_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _to_list(value: Any) -> Any:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _to_label(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


def _to_seconds(value: Any) -> Any:
    """Read a duration such as 1h30min or 01:30:00."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(text := _to_word(value), str):
        return value
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    if _AMOUNT.sub("", text):
        return _to_number(text)
    seconds = 0.0
    for amount, unit in _AMOUNT.findall(text):
        singular = unit if unit in SECONDS else unit.removesuffix("s")
        seconds += float(amount) * SECONDS.get(_UNIT_WORDS.get(singular, singular), math.nan)
    return seconds


def _are_distinct(names: tuple[str, ...]) -> bool:
    return 0 < len(names) == len(set(names))


def _stay_inside(paths: tuple[str, ...]) -> bool:
    return not any(
        path.anchor or ".." in path.parts or not path.parts for path in map(PurePath, paths)
    )


def _codec_name(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError from None
    return codecs.lookup(name).name


_FROM_TEXT, _ANY_CASE = BeforeValidator(_to_number), BeforeValidator(_to_word)
_ONE_OR_MORE = BeforeValidator(_to_list)

Text: TypeAlias = Annotated[str, BeforeValidator(_to_text), Wanted("a name or other text", bool)]
Names: TypeAlias = Annotated[
    tuple[Text, ...],
    _ONE_OR_MORE,
    Wanted("a column, or a list that names each column once", _are_distinct),
]
Duration: TypeAlias = Annotated[
    Positive, BeforeValidator(_to_seconds), Wanted("a duration above 0, such as 90s or 1h30min")
]
Delay: TypeAlias = Annotated[
    PositiveOrZero, BeforeValidator(_to_seconds), Wanted("a duration, such as 0s or 1h30min")
]
Conditions: TypeAlias = Annotated[
    tuple[Text, ...],
    _ONE_OR_MORE,
    Wanted("a condition such as temp <= 85, or a list of different ones", _are_distinct),
]
Sheets: TypeAlias = Annotated[
    tuple[Text, ...], _ONE_OR_MORE, Wanted("a sheet's name, a pattern or a list", _are_distinct)
]
Files: TypeAlias = Annotated[
    tuple[Text, ...],
    _ONE_OR_MORE,
    Wanted("a file inside the data's folder, a pattern such as lab*.xlsx or a list", _stay_inside),
]
Bounds: TypeAlias = Annotated[tuple[Annotated[Finite, _FROM_TEXT], ...], _ONE_OR_MORE]
Changes: TypeAlias = Annotated[tuple[Annotated[Positive, _FROM_TEXT], ...], _ONE_OR_MORE]
Shift: TypeAlias = Annotated[Whole, _FROM_TEXT, Wanted("a whole number other than 0", bool)]
Encoding: TypeAlias = Annotated[
    Text, AfterValidator(_codec_name), Wanted("a text encoding, such as cp1252 or shift_jis")
]
Axes: TypeAlias = Annotated[Literal["steps", "episodes_first", "time_first"], _ANY_CASE]
Label: TypeAlias = Annotated[Text, BeforeValidator(_to_label)]
ClockParts: TypeAlias = Annotated[
    tuple[Annotated[ClockPart, _ANY_CASE], ...],
    _ONE_OR_MORE,
    Wanted("hour, weekday or season, or a list that names each once", _are_distinct),
]
Direction: TypeAlias = Annotated[Literal["up", "down"], _ANY_CASE]


@dataclass(frozen=True, kw_only=True)
class SchemaSection(Options):
    """Options in which a key with no value counts as left out, like the blanks of a draft."""

    @classmethod
    def from_keys(cls, keys: Any) -> Self:
        if isinstance(keys, Mapping):
            blank = {field.name for field in fields(cls) if keys.get(field.name) is None}
            keys = {name: value for name, value in keys.items() if name not in blank}
        return super().from_keys(keys)

    def to_keys(self) -> dict[str, Any]:
        """Return the keys that are given, as a schema's file has them."""
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            key: _written(value, is_duration=key in _DURATION_KEYS)
            for key, value in given.items()
            if value is not None and value != ()
        }


def _written(value: Any, *, is_duration: bool) -> Any:
    if isinstance(value, SchemaSection):
        return value.to_keys()
    if isinstance(value, dict):
        return {key: _written(one, is_duration=is_duration) for key, one in value.items()}
    if isinstance(value, tuple):
        return value[0] if len(value) == 1 else list(value)
    return duration_text(value) if is_duration and isinstance(value, float) else value


@dataclass(frozen=True, kw_only=True)
class ActionSchema(SchemaSection):
    """An entry under `action`: bounds or labels. One number serves all of a column's values."""

    low: Bounds = ()
    high: Bounds = ()
    max_change: Changes = ()
    """The most by which a policy may move the action from one step to the next."""
    labels: tuple[Label, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.low, self.high
        width = max(len(low), len(high))
        if bool(low) != bool(high) or (low and self.labels):
            raise OptionError("", "must have both low and high, or else labels.")
        if low and {len(low), len(high)} - {1, width}:
            raise OptionError("low", "must have one value, or as many as high.")
        if any(low[i % len(low)] >= high[i % len(high)] for i in range(width)):
            raise OptionError("low", "must be below high.")
        if self.max_change and self.labels:
            raise OptionError("max_change", "is for amounts, and cannot go with labels.")
        if width > 1 and len(self.max_change) not in (0, 1, width):
            raise OptionError("max_change", "must have one value, or as many as the bounds.")
        if len(set(map(label_key, self.labels))) < len(self.labels):
            raise OptionError("labels", "must have each label once, whatever its letter case.")

    @property
    def is_amount(self) -> bool:
        return bool(self.low or self.max_change)


@dataclass(frozen=True, kw_only=True)
class TimeSchema(SchemaSection):
    """The keys under `time`. Durations are in seconds."""

    column: Names = ()
    max_gap: Duration | None = None
    zone: Text | None = None
    format: Text | None = None
    day_first: bool | None = None
    unit: Annotated[Literal["ns", "us", "ms", "s", "min", "h", "d"], _ANY_CASE] | None = None
    every: Duration | Annotated[Literal["row"], _ANY_CASE] | None = None
    rewards: Annotated[Literal["sum", "hold"], _ANY_CASE] | None = None
    max_age: Duration | dict[Text, Duration] | None = None
    """How long a reading counts, for every column or for each that is named."""
    max_outage: Duration | None = None
    """How long the last good reading stands in for bad ones."""

    @classmethod
    def from_keys(cls, keys: Any) -> Self:
        """Make the options from a mapping, or from `time: ts`, short for `time: {column: ts}`."""
        return super().from_keys(keys if isinstance(keys, Mapping | cls) else {"column": keys})

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.column) > 2:
            raise OptionError("column", "must be one column, or a date and a time of day.")
        if sum(key is not None for key in (self.format, self.day_first, self.unit)) > 1:
            raise OptionError("", "takes only one of format, day_first and unit. Keep one.")
        if self.max_gap and self.period and self.max_gap < self.period:
            raise OptionError("max_gap", "is below time.every, so each step is a gap. Raise it.")
        if self.zone:
            try:
                zoneinfo.ZoneInfo(self.zone)
            except (KeyError, ValueError, OSError):
                zones = zoneinfo.available_timezones()
                fix = nearest(self.zone, zones, "Give one such as Europe/Berlin.")
                raise OptionError("zone", f"'{self.zone}' is not a time zone. {fix}") from None

    @property
    def period(self) -> float | None:
        """The seconds between steps, if `every` asks for resampling."""
        return None if self.every == "row" else self.every


@dataclass(frozen=True, kw_only=True)
class LongSchema(SchemaSection):
    """The two columns of a long table, which has a row for each reading of each signal."""

    name: Text
    value: Text

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name == self.value:
            raise OptionError("", "must name two columns, as in {name: tag, value: value}.")


@dataclass(frozen=True, kw_only=True)
class JoinSchema(SchemaSection):
    """An entry under `join`: a further source, whose latest values are added to each step."""

    file: Files = ()
    sheet: Sheets = ()
    long: LongSchema | None = None
    time: TimeSchema | None = None
    delay: Delay | None = None
    """How long after its time a value became known."""
    where: Text | None = None
    decimal: Literal[".", ","] | None = None
    encoding: Encoding | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.file or self.sheet):
            raise OptionError("", "must have a `file`, or a `sheet` of the log's own workbook.")
        for key in ("every", "max_gap", "rewards"):
            if getattr(self.time, key, None):
                raise OptionError(
                    f"time.{key}",
                    "is about the steps, so it belongs under the schema's own `time`. To limit "
                    "how long a value is held, give `max_age`.",
                )


def _by_column(value: Any, entries: str) -> Mapping[Any, Any]:
    """Give a column, or each of a list, the entry None. `entries` is for the error's message."""
    if isinstance(value, Mapping):
        return value
    columns = _to_list(value)
    if not all(isinstance(column, str | Real) for column in columns):
        raise ValueError(f"a column, a list of columns, or {entries}")
    if len(set(columns)) < len(columns):
        raise ValueError("a list that names each column once")
    return dict.fromkeys(columns)


def _to_action_entries(value: Any) -> Any:
    """Bring every way to write `action` into the form {column: entry}."""
    value = _by_column(value, "an entry for each column")
    own_keys = [field.name for field in fields(ActionSchema) if field.name in value]
    if any(not isinstance(value[key], Mapping | ActionSchema) for key in own_keys):
        return {None: value}
    return {column: {} if entry is None else entry for column, entry in value.items()}


ActionEntries: TypeAlias = Annotated[
    dict[Text | None, ActionSchema], BeforeValidator(_to_action_entries)
]
"""Each column or pattern, with its entry. None stands for whatever the data calls its action."""


def _to_category_entries(value: Any) -> Any:
    """Bring every way to write `categories` into the form {column: labels}."""
    value = _by_column(value, "the labels of each column")
    return {column: [] if labels is None else _to_list(labels) for column, labels in value.items()}


CategoryEntries: TypeAlias = Annotated[
    dict[Text, tuple[Label, ...]], BeforeValidator(_to_category_entries)
]
"""Each column or pattern, with its labels. Without any, they are those that the log has."""


@dataclass(frozen=True, kw_only=True)
class Schema(SchemaSection):
    """A whole schema. A key that was left out is None or empty."""

    observation: Names = ()
    next_observation: Names = ()
    categories: CategoryEntries | None = None
    clock: ClockParts = ()
    action: ActionEntries | None = None
    normalized_actions: bool | None = None
    action_mask: Names = ()
    next_action_mask: Names = ()
    reward: Text | None = None
    limits: Conditions = ()
    inputs: Names = ()
    propensity: Text | None = None
    planned_action: Names = ()
    episode: Names = ()
    terminated: Annotated[Literal[False] | Names, Wanted("a column, a list or false")] = ()
    truncated: Names = ()
    done: Names = ()
    not_done: Names = ()
    step: Text | None = None
    time: TimeSchema | None = None
    missing: Annotated[Literal["error", "split", "hold"], _ANY_CASE] | None = None
    time_limit: Annotated[Count, _FROM_TEXT] | None = None
    ends: Annotated[Literal["truncated", "terminal"], _ANY_CASE] | None = None
    shift_flags: Shift | None = None
    reset_rows: Annotated[Literal["drop"], _ANY_CASE] | None = None
    keep: Names = ()
    ignore: Names = ()
    decimal: Literal[".", ","] | None = None
    encoding: Encoding | None = None
    long: LongSchema | None = None
    file: Files = ()
    sheet: Sheets = ()
    where: Text | None = None
    join: dict[Text, JoinSchema] | None = None
    axes: Axes | None = None
    effects: dict[Text, dict[Text, Direction]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for column, labels in (self.categories or {}).items():
            if len(set(map(label_key, labels))) < len(labels):
                raise OptionError(
                    f"categories.{column}", "must have each label once, whatever its letter case."
                )
        if self.terminated is False and (self.ends == "terminal" or self.time_limit):
            other = "time_limit" if self.time_limit else "ends: terminal"
            raise InputError(f"`terminated: false` leaves `{other}` nothing to do. Remove one.")
        for key in ("max_age", "max_outage") if self.join else ("max_age", "max_outage", "rewards"):
            if getattr(self.time_keys, key) and not self.holds_readings:
                fix = "Move it into an entry of `join`" if self.join else "Remove it"
                raise InputError(f"`time.{key}` needs `long` or a period as `time.every`. {fix}.")
        for key in ("step", "next_observation", *CHANCE_KEYS, "shift_flags", "reset_rows"):
            if self.holds_readings and getattr(self, key):
                other = "long" if self.long else "time.every"
                raise InputError(
                    f"`{key}` is for rows that are steps, and `{other}` makes new steps from the "
                    "rows. Remove one."
                )

    @property
    def time_keys(self) -> TimeSchema:
        """The keys under `time`, which are all empty if the schema has none."""
        return self.time or TimeSchema()

    @property
    def holds_readings(self) -> bool:
        """Whether the rows are readings that steps are made from, and not steps themselves."""
        return bool(self.long or self.time_keys.period)

    @property
    def holds_values(self) -> bool:
        """Whether an empty cell stands for its column's latest value."""
        if self.holds_readings:
            return bool(self.long) or self.missing != "split"
        return self.missing == "hold"

    @property
    def allows_empty_cells(self) -> bool:
        return self.missing in ("split", "hold")


@dataclass(frozen=True, kw_only=True)
class FileSchema(Schema):
    """A schema that knows its file, so that a folder's schema is not read as part of its log."""

    path: Path


@dataclass(frozen=True, kw_only=True)
class SourceSchema(Schema):
    """The schema by which a joined source is read. Its rows are always readings."""

    @classmethod
    def of(cls, entry: JoinSchema, log: Schema) -> Self:
        """Combine an entry of `join` with those keys of the log that concern every source."""
        keys = {key: value for key, value in vars(entry).items() if key != "delay"}
        for key in ("observation", "inputs", "action", "missing", "ignore"):
            keys[key] = getattr(log, key)
        keys["time"] = entry.time or TimeSchema()
        return cls(**keys)

    @property
    def holds_readings(self) -> bool:
        return True

    @property
    def holds_values(self) -> bool:
        return True


def load_schema(source: str | os.PathLike[str] | Mapping[str, Any] | Schema) -> Schema:
    """Read and check a schema, from a YAML file or from its content as a dict."""
    path = None
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        source = read_schema_file(path)
    elif not isinstance(source, Mapping | Schema):
        kind = type(source).__name__
        raise InputError(f"A schema is a YAML file's path or a dict, not a {kind}.")
    try:
        schema = Schema.from_keys(source)
    except InputError as error:
        raise InputError(f"In the schema{f' {path}' if path else ''}: {error}") from None
    return schema if path is None else FileSchema(**vars(schema), path=path)


_MOST_BYTES = 4 << 20
_MOST_VALUES = 200_000
_MOST_NESTING = 32
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


def read_schema_file(path: Path) -> Any:
    """Return the unchecked content of a schema's YAML file. Numbers in it stay text."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read the schema {path}: {error.strerror or error}. Check the path."
        ) from error
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is too large to be a schema. Give a YAML file.")
    try:
        require_bounded(content)
        entries = yaml.load(content, _SchemaLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"The schema {path} is not valid YAML at line {line}: {error.problem}. Correct it: "
            "indent with spaces, and quote a value that holds any of * ` : # [ ]."
        ) from error
    except (yaml.YAMLError, *DECODING_ERRORS) as error:
        raise InputError(
            f"The schema {path} cannot be read: {one_line(error)}. Save it as YAML in UTF-8."
        ) from error
    return {} if entries is None else entries


def require_bounded(content: bytes) -> None:
    """Raise ValueError for YAML that is nested too deeply, or whose aliases expand too far."""
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            sizes[event.anchor] = _MOST_VALUES  # Until it closes, an alias of it is a cycle.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > _MOST_VALUES or len(unclosed) > _MOST_NESTING:
            raise ValueError("it is nested too deeply, or stands for too many values")


class _SchemaLoader(yaml.SafeLoader):  # type: ignore[misc]
    """Leaves values as text, since YAML would make `off` a boolean and `007` the number 7."""

    yaml_implicit_resolvers: ClassVar[dict[str, list[Any]]] = {
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                if key.value in seen:
                    problem = f"'{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_SchemaLoader.add_implicit_resolver(
    "tag:yaml.org,2002:bool", re.compile("^(true|false)$", re.IGNORECASE), list("tTfF")
)
