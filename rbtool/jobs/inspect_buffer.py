"""The `inspect-buffer` command: summarise and check data, and write its report or its schema."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import yaml

from rbtool.analysis.inspection import summarize_with_progress
from rbtool.analysis.markup import require_page_file, write_page
from rbtool.analysis.report import html_page
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset
from rbtool.data.files import write_output
from rbtool.errors import InputError
from rbtool.logs.schema import UnnamedColumnsError
from rbtool.options import Flag, PathArgument, entry_point
from rbtool.sources import is_path, open_joined, propose_layout, schema_content
from rbtool.wording import listed, printable

if TYPE_CHECKING:
    from rbtool.logs.drafts import Proposal

File: TypeAlias = PathArgument | None

_REWARD_EXAMPLE = '"-abs(next.temp - 75) - 0.1 * abs(heat - prev.heat)"'


@entry_point
def inspect_buffer(
    source: Any,
    *,
    schema: Any = None,
    allow_pickle: Flag = False,
    strict: Flag = False,
    html: File = None,
    write_schema: File = None,
) -> dict[str, Any]:
    """Summarise and check data, and return what `rbtool inspect-buffer --json` prints.

    Args:
        source: A path, a list of one log's files, or data in memory.
        schema: A schema file, or its content as a dict.
        allow_pickle: Read files that hold pickles, which can run any code.
        strict: Also verify the checksums.
        html: A file for the report, with plots.
        write_schema: A new file for the schema that was inferred from a table. If the log
            needs a schema first, it gets a draft, and the InputError says so.
    """
    return run_inspection(source, schema, allow_pickle, strict, html, write_schema).to_json()


def run_inspection(
    source: Any, schema: Any, allow_pickle: bool, strict: bool, html: File, write_schema: File
) -> Summary:
    """Return the summary of the source, having written the files that were asked for."""
    page_file = Path(html).expanduser() if html else None
    schema_file = Path(write_schema).expanduser() if write_schema else None
    _require_free_names(page_file, schema_file)
    try:
        dataset = open_one(source, schema, allow_pickle)
    except InputError as error:
        if not schema_file:
            raise
        _write_draft(source, schema, error, schema_file)
    summary = summarize_with_progress(dataset, checksums=strict)
    if schema_file:
        text = _schema_text(
            dataset, "How rbtool read the data. Edit it, and pass it with --schema."
        )
        proposal = propose_layout(_as_sources(source), schema)
        write_output(schema_file, _with_hints(text + _suggestions(proposal), proposal))
    if page_file:
        write_page(page_file, html_page(dataset, summary))
    return summary


def open_one(source: Any, schema: Any, allow_pickle: bool) -> Dataset:
    """Open the source as one dataset. Several paths must be the files of one log."""
    first, *others = open_joined(_as_sources(source), schema, allow_pickle=allow_pickle)
    if others:
        raise InputError(
            f"{first.path} and {others[0].path} are not files of one log. Inspect each alone, or "
            "merge them with `rbtool convert`."
        )
    return first


def _as_sources(source: Any) -> Sequence[Any]:
    return source if isinstance(source, list | tuple) and source else [source]


def _require_free_names(page_file: Path | None, schema_file: Path | None) -> None:
    """Refuse to overwrite anything but an earlier report, before the data is read."""
    if page_file and schema_file and page_file.resolve() == schema_file.resolve():
        raise InputError(f"{page_file} cannot be both the page and the schema. Use two names.")
    if page_file:
        require_page_file(page_file)
    if schema_file and schema_file.exists():
        raise InputError(f"{schema_file} already exists. Use another name, or delete it.")


def _write_draft(source: Any, schema: Any, error: InputError, file: Path) -> NoReturn:
    """Write a draft for a log that was refused, if one can help, and raise an error either way."""
    cause, text, proposed = str(error), "", ""
    if isinstance(error, UnnamedColumnsError):
        cause, text = error.cause, error.draft
    if (proposal := propose_layout(_as_sources(source), schema)) and proposal.keys:
        given = schema_content(Path(schema).expanduser() if is_path(schema) else schema or {})
        keys = {**given, **proposal.keys}
        try:
            dataset = open_one(source, keys, allow_pickle=False)
            text = _schema_text(dataset, "A draft. Check it, and pass it with --schema.")
        except UnnamedColumnsError as unnamed:
            cause, text = unnamed.cause, unnamed.draft
        except InputError as other:
            if str(other) == str(error):
                raise
            cause = str(other)
            text = _as_comments(["A draft, with which the log is still refused:", cause])
            text += _as_yaml(keys)
        text += _as_comments(proposal.remarks)
        proposed = f", which proposes {listed([f'`{key}`' for key in proposal.keys])}"
    if not text:
        raise error
    write_output(file, _with_hints(text, proposal))
    raise InputError(
        f"{cause} Wrote a draft to {file}{proposed}: fill it in, and pass it as the schema."
    ) from None


def _suggestions(proposal: "Proposal | None") -> str:
    """Return as comments the keys that would change how a log was read, if any may be wanted."""
    proposed = proposal.keys if proposal else {}
    keys = {key: one for key, one in proposed.items() if key in ("where", "join")}
    if not (proposal and keys):
        return ""
    remarks = [one for one in proposal.remarks if one.startswith(tuple(keys))]
    lines = [
        "These keys were not applied. To use one, take away the # before it.",
        *_as_yaml(keys).splitlines(),
    ]
    return _as_comments(lines) + _as_comments([f"({one})" for one in remarks])


def _with_hints(text: str, proposal: "Proposal | None") -> bytes:
    """End a schema's text with comments on what only a person can decide."""
    hints = []
    if not yaml.safe_load(text).get("reward"):
        hints.append(f"The reward may be a formula, and can charge for moves: {_REWARD_EXAMPLE}")
    if proposal and proposal.clock:
        hints += [
            "If the best action follows the time, use the next line. Times in UTC need time.zone.",
            f"clock: [{', '.join(proposal.clock)}]",
        ]
    return (text + _as_comments(hints)).encode()


def _schema_text(dataset: Dataset, title: str) -> str:
    if (schema := dataset.inferred_schema()) is None:
        raise InputError(
            f"{dataset.path} is {dataset.format} data, whose layout needs no schema. Only a "
            "table's is inferred."
        )
    return _as_comments([title]) + _as_yaml(schema)


def _as_yaml(keys: dict[str, Any]) -> str:
    has_sections = any(isinstance(value, dict | list) for value in keys.values())
    style = None if has_sections else False
    return str(
        yaml.safe_dump(
            keys, sort_keys=False, default_flow_style=style, allow_unicode=True, width=1000
        )
    )


def _as_comments(lines: Sequence[str]) -> str:
    return "".join(f"# {printable(line)}\n" for line in lines)
