"""Choosing a job's folder, and never replacing anything in it unasked."""

import itertools
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rbtool.config.resolved import to_yaml
from rbtool.data.disk.array_file import was_never_committed
from rbtool.data.files import CONFIG_FILE, PARTIAL_SUFFIX, make_folder, replace_file
from rbtool.data.locks import LOCK_FILE
from rbtool.errors import InputError

DEFAULT_PARENTS = {"collect": Path("data"), "train": Path("runs")}


@contextmanager
def output_folder(out: Path | None, command: str, label: str) -> Iterator[Path]:
    """Yield `out`, or else a new folder of this job's own, which is removed if it stays empty."""
    if out is not None:
        yield out
        return
    parent = DEFAULT_PARENTS[command]
    created = make_folder(parent)
    stem = re.sub(r"[^\w-]+", "-", label.lower()) + time.strftime("-%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        out = parent / (stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            out.mkdir()
            break
    assert out is not None
    try:
        yield out
    finally:
        with suppress(OSError):
            for folder in (out, *created):
                folder.rmdir()


def require_unused(folder: Path, *, is_own: bool, may_replace: bool, what: str, fix: str) -> None:
    """Refuse a folder with anything in it, unless that is this command's and may be replaced."""
    if is_own:
        if not may_replace:
            raise InputError(f"{folder} already holds a {what}. Use another out, or pass {fix}.")
    elif not all(_is_leftover(path) for path in folder.iterdir()):
        raise InputError(
            f"{folder} holds files that are not a {what} of rbtool's, so it is left as it is, "
            "even with overwrite=true. Use another out."
        )


def save_config(folder: Path, command: str, config: Mapping[str, Any]) -> None:
    """Write a job's config, under a comment with the command that repeats the job."""
    heading = f"# rbtool {command} --config-dir THIS_FOLDER --config-name config out=NEW_FOLDER\n"
    replace_file(folder / CONFIG_FILE, (heading + to_yaml(config)).encode())


def _is_leftover(path: Path) -> bool:
    """Return whether a job that was killed before its first save could have left this file."""
    return path.name == LOCK_FILE or path.name.endswith(PARTIAL_SUFFIX) or was_never_committed(path)
