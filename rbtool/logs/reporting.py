"""Saying how a log was read: as notes, and as a schema."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rbtool.data.dataset import Problem
from rbtool.formats.common.names import listed
from rbtool.logs.files import Table
from rbtool.logs.keys import duration_text
from rbtool.logs.roles import Assignment
from rbtool.logs.schema import Schema, Time
from rbtool.wording import counted

NO_REWARD = Problem(
    "no_reward",
    "info",
    "No column is named like a reward, so the log is fit for agent=bc only. A schema's `reward` "
    "names a column, or computes one.",
)
_COPIED_KEYS = (
    *("missing", "time_limit", "ends", "shift_flags", "reset_rows"),
    *("decimal", "encoding", "axes", "effects"),
)


def guessed_observation(columns: list[str]) -> Problem:
    message = (
        f"No column is named like an observation, so all other numbers were taken: "
        f"{listed(columns)}. List the right ones as `observation` in a schema."
    )
    return Problem("guessed_observation", "warning", message)


def inferred_actions(labels: list[str] | None, is_discrete: bool) -> Problem:
    if labels:
        message = (
            f"The actions are labels, numbered from 0 in alphabetical order: {listed(labels)}. "
            "A schema's `labels` sets the order."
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


def describe_tables(tables: Sequence[Table], assignment: Assignment) -> Iterator[Problem]:
    if len(tables) > 1:
        order = "time" if assignment.roles.time else "name"
        message = f"{counted(len(tables), 'file')} were read as one log, in the order of {order}."
        yield Problem("joined_files", "info", message)
    if oddities := dict.fromkeys(oddity for table in tables for oddity in table.layout):
        yield Problem("table_layout", "info", f"The table was read with {', '.join(oddities)}.")
    skipped = []
    for kind in dict.fromkeys(kind for table in tables for kind in table.skipped):
        having = [table for table in tables if kind in table.skipped]
        count = sum(table.skipped[kind][0] for table in having)
        first = having[0].place(having[0].skipped[kind][1])
        skipped.append(f"{counted(count, f'{kind} row')}, first at {first}")
    if skipped:
        yield Problem("skipped_rows", "info", f"These are not steps: {'; '.join(skipped)}.")

    roles = assignment.roles.by_name()
    found = [role for role in assignment.recognised if role in roles and role != "lost"]
    if found:
        parts = "; ".join(f"{role}: {listed(roles[role], 4)}" for role in found)
        yield Problem("inferred_columns", "info", f"Columns were told by their names. {parts}.")
    unused = dict.fromkeys(assignment.unused())
    for table in tables[1:]:
        first_has = set(assignment.header.columns)
        others = [name for name in table.header.columns if name not in first_has]
        unused |= dict.fromkeys(name for name in others if not assignment.header.find(name))
    if unused:
        message = (
            f"{counted(len(unused), 'column')} went unused: {listed(unused)}. A schema can add "
            "columns to `observation`, or `keep` or `ignore` them."
        )
        yield Problem("unused_columns", "info", message)


def as_schema(
    given: Schema, assignment: Assignment, time: Time, labels: list[str] | None
) -> dict[str, Any]:
    """With everything that was inferred spelled out."""
    entries: dict[str, Any] = {
        role: list(names) if len(names) > 1 or role == "observation" else names[0]
        for role, names in assignment.roles.by_name().items()
        if role != "lost"
    }
    actions = assignment.actions
    if labels:
        entries["action"] = {assignment.roles.action[0]: {"labels": list(labels)}}
    elif any(action.low for action in actions.values()):
        bounds = {
            action.column: {"low": _one_or_all(action.low), "high": _one_or_all(action.high)}
            for action in actions.values()
        }
        entries["action"] = bounds.get(None, bounds)
    if given.reward is not None:
        entries["reward"] = given.reward
    if given.terminated is False:
        entries["terminated"] = False
    if "time" in entries:
        rules = {key: value for key, value in asdict(time).items() if value is not None}
        entries["time"] = rules | {"column": entries["time"]}
        if time.max_gap:
            entries["time"]["max_gap"] = duration_text(time.max_gap)
        if given.period:
            entries["time"]["every"] = duration_text(given.period)
    if given.long:
        entries["long"] = asdict(given.long)
    entries |= {"missing": "error", "ends": "truncated"}
    entries |= {key: value for key in _COPIED_KEYS if (value := getattr(given, key)) is not None}
    return entries | ({"ignore": list(assignment.ignored)} if assignment.ignored else {})


def _one_or_all(bounds: tuple[float, ...]) -> float | list[float]:
    return bounds[0] if len(bounds) == 1 else list(bounds)
