"""The `inspect-buffer` command: summarise and check data, and write its report or its schema."""

import os
from pathlib import Path
from typing import Any

from rbtool.analysis.inspection import summarize_with_progress
from rbtool.analysis.markup import require_page_file, write_page
from rbtool.analysis.report import html_page
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset
from rbtool.data.files import write_output
from rbtool.errors import InputError
from rbtool.logs.schema import UnnamedColumnsError
from rbtool.sources import open_joined

File = str | os.PathLike[str] | None


def inspect_buffer(
    source: Any,
    *,
    schema: Any = None,
    allow_pickle: bool = False,
    strict: bool = False,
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
        write_schema: A new file for the schema that was inferred from a table. If columns must
            be named first, it gets a draft, and the InputError says so.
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
    except UnnamedColumnsError as error:
        if not schema_file:
            raise
        write_output(schema_file, error.draft.encode())
        raise InputError(
            f"{error.cause} Wrote a draft to {schema_file}: fill it in, and pass it as the schema."
        ) from None
    summary = summarize_with_progress(dataset, checksums=strict)
    if schema_file:
        write_output(schema_file, _schema_text(dataset).encode())
    if page_file:
        write_page(page_file, html_page(dataset, summary))
    return summary


def open_one(source: Any, schema: Any, allow_pickle: bool) -> Dataset:
    """Open the source as one dataset. Several paths must be the files of one log."""
    given = source if isinstance(source, list | tuple) and source else [source]
    first, *others = open_joined(given, schema, allow_pickle=allow_pickle)
    if others:
        raise InputError(
            f"{first.path} and {others[0].path} are not files of one log. Inspect each alone, or "
            "merge them with `rbtool convert`."
        )
    return first


def _require_free_names(page_file: Path | None, schema_file: Path | None) -> None:
    """Refuse to overwrite anything but an earlier report, before the data is read."""
    if page_file and schema_file and page_file.resolve() == schema_file.resolve():
        raise InputError(f"{page_file} cannot be both the page and the schema. Use two names.")
    if page_file:
        require_page_file(page_file)
    if schema_file and schema_file.exists():
        raise InputError(f"{schema_file} already exists. Use another name, or delete it.")


def _schema_text(dataset: Dataset) -> str:
    import yaml

    if (schema := dataset.inferred_schema()) is None:
        raise InputError(
            f"{dataset.path} is {dataset.format} data, whose layout needs no schema. Only a "
            "table's is inferred."
        )
    text = yaml.safe_dump(schema, sort_keys=False, default_flow_style=None, allow_unicode=True)
    return f"# How rbtool read the data. Edit it, and pass it with --schema.\n{text}"
