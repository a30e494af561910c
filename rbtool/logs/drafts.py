"""A schema to start from, for a table that cannot be read until some columns are named."""

import json
from collections.abc import Sequence
from typing import NoReturn

import yaml

from rbtool.formats.common.names import listed
from rbtool.logs.files import Table
from rbtool.logs.reporting import as_schema
from rbtool.logs.resampling import long_columns, pivot
from rbtool.logs.roles import Assignment
from rbtool.logs.schema import Schema, Time, UnnamedColumnsError
from rbtool.wording import printable, shown

_EXAMPLES = {
    "action": "action: [valve]",
    "observation": "observation: [temp, flow]",
    "episode": "episode: machine",
    "time": "time: {column: ts}",
    "action_mask": "action_mask: mask_*",
}


def require_roles(assignment: Assignment, schema: Schema, *wanted: str) -> None:
    for role in wanted:
        if not getattr(assignment.roles, role):
            header = assignment.header
            raise UnnamedColumnsError(
                f"No column of {header.source} is named like the {role}. It has "
                f"{listed(header.columns, 20)}.",
                f"Name the {role} in a schema file, such as `{_EXAMPLES[role]}`, and pass that as "
                "the schema.",
                _draft(assignment, schema, role),
            )


def refuse_turns(assignment: Assignment, schema: Schema, column: str) -> NoReturn:
    raise UnnamedColumnsError(
        f"The values of {shown(column)} take turns in {assignment.header.source}, so its rows may "
        "be those of several episodes.",
        f"In a schema, put `episode: {_quoted(column)}` if each value has its own, and otherwise "
        f"`ignore: {_quoted(column)}`.",
        _draft(assignment, schema, "episode"),
    )


def refuse_long_table(tables: Sequence[Table], schema: Schema) -> None:
    """Names the `long` key, if the tables look as if they need it."""
    if schema.long or not (long := long_columns(tables[0].header)):
        return
    header = pivot(tables, long, ())[0].header
    # The schema may name signals that are not there, so the draft starts anew.
    drafted = Schema(long=long, time=schema.time, decimal=schema.decimal, encoding=schema.encoding)
    raise UnnamedColumnsError(
        f"{header.source} looks like a long table, with a row for each reading of a signal.",
        f"In a schema, put `long: {{name: {_quoted(long.name)}, value: {_quoted(long.value)}}}`, "
        "the time between steps as in `time: {every: 1min}`, and the signals that are the "
        f"`action` and the `observation`. It then has {listed(header.columns, 20)}.",
        _draft(Assignment(header, drafted), drafted, "action"),
    )


def _quoted(column: str) -> str:
    """As YAML needs it."""
    return column if column.isidentifier() else printable(json.dumps(column, ensure_ascii=False))


def _draft(assignment: Assignment, schema: Schema, role: str) -> str:
    entries = as_schema(schema, assignment, schema.time or Time(), None)
    # Stated in a schema, these guesses would be trusted, though no value has been checked yet.
    for key in ("time", "episode", "step", "ends"):
        if not getattr(schema, key):
            entries.pop(key, None)
    blank = dict.fromkeys(key for key in (role, "observation", "reward") if key not in entries)
    unused = printable(json.dumps(assignment.unused(), ensure_ascii=False))
    return (
        f"# A draft. Fill in the {role}, as in `{_EXAMPLES[role]}`, and pass it with --schema.\n"
        f"# Columns with no role yet: {unused}\n"
        + "".join(f"{key}:\n" for key in blank)
        + yaml.safe_dump(entries, sort_keys=False, default_flow_style=False, allow_unicode=True)
    )
