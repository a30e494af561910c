"""What the commands show: results on standard output, and messages on standard error."""

import json
import logging
import os
import re
import shutil
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import Any

from rbtool.errors import InputError, JobError, WorkerError, describe_file_limit, one_line
from rbtool.wording import number, printable

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
TRACEBACK_VARIABLE = "RBTOOL_TRACEBACK"


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_facts(title: str, facts: Mapping[str, object]) -> None:
    """Print a title over labelled lines. A fact that is None is left out."""
    print(printable(title))
    shown = {
        printable(label): printable(str(fact)) for label, fact in facts.items() if fact is not None
    }
    label_width = max(map(len, shown), default=0)
    for label, fact in shown.items():
        print(hanging(f"  {label:<{label_width}}  ", fact, line_width()).rstrip())


def line_width() -> int:
    """Return the terminal's width. A pipe has no limit, so that grep gets each message whole."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def hanging(head: str, text: str, width: int) -> str:
    """Set `text` beside `head`, breaking lines only after commas so that commands stay whole."""
    first, *others = re.split(r"(?<=[,;]) ", text)
    lines = [head + first]
    for part in others:
        if len(lines[-1]) + 1 + len(part) <= width:
            lines[-1] += f" {part}"
        else:
            lines.append(" " * len(head) + part)
    return "\n".join(lines)


def print_table(rows: Iterable[Sequence[str]], right_from: int | None = None) -> None:
    """Print aligned columns of plain text. Those from `right_from` on are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(width) if right_from is None or column < right_from else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print(("  " + "  ".join(padded)).rstrip())


def print_wrapped(text: str) -> None:
    """Print a paragraph, wrapped on a terminal and on one line in a pipe."""
    text = printable(text)
    if sys.stdout.isatty():
        width = min(110, line_width())
        text = textwrap.fill(text, width, subsequent_indent="  ", break_on_hyphens=False)
    print(text)


def print_groups(score: str, groups: Sequence[tuple[Sequence[str], Mapping[str, Any]]]) -> None:
    """Print groups of runs, each given as its settings and its score's mean and interval."""
    print(f"{score}, over runs that differ only by seed")
    rows = [("Settings", "Runs", "Mean", "95% interval")]
    for settings, one in groups:
        interval = "-" if one["low"] is None else f"{number(one['low'])} to {number(one['high'])}"
        rows.append((" ".join(settings) or "-", str(one["n"]), number(one["mean"]), interval))
    print_table(rows, right_from=1)


def keep_output_clean() -> AbstractContextManager[Any]:
    """Send what environments and a user's classes print to standard error, away from results."""
    return redirect_stdout(sys.stderr)


def say(text: str) -> None:
    """Print one line on standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def report_error(error: Exception) -> int:
    """Show an error, and return the exit code for it. A bug keeps its traceback."""
    if hasattr(error, "format_message"):  # Typer's usage errors, whose classes are private.
        text = " ".join(error.format_message().split()).replace(": Value error, ", ": ")
        say(f"Error: {text}{'' if text.endswith(('.', '?')) else '.'} See --help.")
        return BAD_INPUT
    wants_traceback = bool(os.environ.get(TRACEBACK_VARIABLE))
    if (advice := describe_file_limit(error)) and not wants_traceback:
        say(f"Error: {advice}")
        return FAILED
    is_expected = isinstance(error, InputError | JobError | OSError | MemoryError)
    cause = error.__cause__
    if wants_traceback or not is_expected:
        traceback.print_exception(error)
    elif isinstance(error, JobError) and cause and not isinstance(cause, OSError):
        _show_cause(cause)  # The user's own environment or policy failed.
    if isinstance(error, WorkerError):
        _show_cause(error)
        say(f"Error: {str(error).splitlines()[0]}")
    elif is_expected:
        say(f"Error: {one_line(error)}")
    return BAD_INPUT if isinstance(error, InputError) else FAILED


def _show_cause(error: BaseException) -> None:
    if not isinstance(error, WorkerError):
        traceback.print_exception(error)
    elif trace := str(error).partition("\n")[2]:
        print(trace, file=sys.stderr)


class _TerminalLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"{'Warning' if record.levelno >= logging.WARNING else 'Note'}: {record.getMessage()}")


@contextmanager
def show_logs() -> Iterator[None]:
    """Show rbtool's log and Python's warnings on standard error, one line each."""
    logger, handler = logging.getLogger("rbtool"), _TerminalLogHandler()
    level = logger.level
    if not any(isinstance(one, _TerminalLogHandler) for one in logger.handlers):
        logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    # Gymnasium colours its warnings.
    text = str(message).removeprefix("\x1b[33m").removeprefix("WARN: ").removesuffix("\x1b[0m")
    say(f"Warning: {' '.join(text.split())}")
