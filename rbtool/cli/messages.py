"""Errors, warnings and notes on standard error, a line each."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rbtool.errors import InputError, JobError, WorkerError, describe_file_limit, one_line
from rbtool.wording import printable

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
TRACEBACK_VARIABLE = "RBTOOL_TRACEBACK"


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def report_error(error: Exception) -> int:
    """Show an error, and return the exit code for it. A bug keeps its traceback."""
    if hasattr(error, "format_message"):  # Typer's usage errors, whose classes are private.
        text = " ".join(error.format_message().split()).replace(": Value error, ", ": ")
        say(f"Error: {text}{'' if text.endswith(('.', '?')) else '.'} See --help.")
        return BAD_INPUT
    if (advice := describe_file_limit(error)) and not os.environ.get(TRACEBACK_VARIABLE):
        say(f"Error: {advice}")
        return FAILED
    expected = isinstance(error, InputError | JobError | OSError | MemoryError)
    if not expected or os.environ.get(TRACEBACK_VARIABLE):
        traceback.print_exception(error)
    elif (
        isinstance(error, JobError) and error.__cause__ and not isinstance(error.__cause__, OSError)
    ):
        _show_cause(error.__cause__)  # The user's own environment or policy failed.
    if isinstance(error, WorkerError):
        _show_cause(error)
        say(f"Error: {str(error).splitlines()[0]}")
    elif expected:
        say(f"Error: {one_line(error)}")
    return BAD_INPUT if isinstance(error, InputError) else FAILED


def _show_cause(error: BaseException) -> None:
    if not isinstance(error, WorkerError):
        traceback.print_exception(error)
    elif trace := str(error).partition("\n")[2]:
        print(trace, file=sys.stderr)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"{'Warning' if record.levelno >= logging.WARNING else 'Note'}: {record.getMessage()}")


@contextmanager
def show_logs() -> Iterator[None]:
    logger, handler = logging.getLogger("rbtool"), _Handler()
    level = logger.level
    if not any(isinstance(one, _Handler) for one in logger.handlers):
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
