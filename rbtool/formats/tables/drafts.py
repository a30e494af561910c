"""A schema to start from, for a table that cannot be read until some columns are named."""

import json

import yaml

from rbtool.formats.common.names import listed
from rbtool.formats.schema import Schema, Time, UnnamedColumnsError
from rbtool.formats.tables.reporting import as_schema
from rbtool.formats.tables.roles import Assignment
from rbtool.wording import printable

_EXAMPLES = {
    "action": "action: [valve]",
    "observation": "observation: [temp, flow]",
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


def _draft(assignment: Assignment, schema: Schema, role: str) -> str:
    entries = as_schema(schema, assignment, schema.time or Time(), None)
    blank = dict.fromkeys(key for key in (role, "observation", "reward") if key not in entries)
    unused = printable(json.dumps(assignment.unused(), ensure_ascii=False))
    return (
        f"# A draft. Fill in the {role}, as in `{_EXAMPLES[role]}`, and pass it with --schema.\n"
        f"# Columns with no role yet: {unused}\n"
        + "".join(f"{key}:\n" for key in blank)
        + yaml.safe_dump(entries, sort_keys=False, default_flow_style=False, allow_unicode=True)
    )
