"""Choosing a job's folder, and never replacing anything in it unasked."""

import itertools
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rbtool.config.building import with_class_defaults
from rbtool.config.composing import to_yaml
from rbtool.config.groups import CLASS_GROUPS
from rbtool.config.overrides import escaped
from rbtool.config.variables import REFERENCES, Source, sources_of
from rbtool.data.disk.array_file import was_never_committed
from rbtool.data.files import CONFIG_FILE, PARTIAL_SUFFIX, make_folder, replace_file
from rbtool.data.locks import LOCK_FILE
from rbtool.data.metadata import Place, leaves, replaced
from rbtool.data.values import Reference
from rbtool.errors import InputError

DEFAULT_PARENTS = {"collect": Path("data"), "train": Path("runs")}


@contextmanager
def output_folder(out: Path | None, command: str, label: str) -> Iterator[Path]:
    """`out`, or else a new folder that no other run can have, removed again if it stays empty."""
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
    heading = f"# rbtool {command} --config-dir THIS_FOLDER --config-name config out=NEW_FOLDER\n"
    replace_file(folder / CONFIG_FILE, (heading + to_yaml(config)).encode())


def reproducible(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the config to save, with references in place of environment variables' values.

    `overwrite` and `append` are turned off, so that running it again leaves this output alone.
    """
    saved = {**config, "out": str(folder)}
    saved.pop(REFERENCES, None)
    saved |= {one: with_class_defaults(one, saved[one]) for one in CLASS_GROUPS if one in saved}
    saved = replaced(saved, _references(saved, sources_of(config)))
    return saved | {name: False for name in ("overwrite", "append", "inherit") if name in config}


def _references(saved: Mapping[str, Any], sources: Mapping[Place, Source]) -> dict[Place, str]:
    references: dict[Place, str] = {place: source.reference for place, source in sources.items()}
    for place, value in leaves(saved):
        if place not in sources or value == sources[place].value:
            continue
        if place == ("seed",):  # Appending uses a derived seed, which is saved instead.
            del references[place]
        elif place[0] in ("out", "data", "init_from"):
            # The job has made the path absolute, or added a sweep's job number.
            before, found, after = str(value).rpartition(str(Path(str(sources[place].value))))
            if found:
                references[place] = Reference(escaped(before) + references[place] + escaped(after))
    if ("schema",) in sources and isinstance(sources["schema",].value, str):
        del references["schema",]  # The run keeps the file's content, and not its path.
    return references


def _is_leftover(path: Path) -> bool:
    """Whether a job that was killed before it had saved anything could have left this file."""
    return path.name == LOCK_FILE or path.name.endswith(PARTIAL_SUFFIX) or was_never_committed(path)
