"""The `convert` command: writing data in another format, merged, filtered and split.

The filters and the split choose a stretch of each episode for each target, and `analysis.merge`
gathers those steps. A `ConvertTarget` puts them on disk, so that nothing is ever half written.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from rbtool.analysis.episodes import Episodes
from rbtool.analysis.merge import MergedFields, MergedSteps, MergeSource, find_field
from rbtool.analysis.selection import (
    Filters,
    describe_dropped,
    split_by_episode,
    split_by_field,
    split_by_time,
)
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.data.files import PARTIAL_SUFFIX, exchange, require_apart, sync_file, sync_folder
from rbtool.data.frames import DEFAULT_LEVEL, Framing, require_zstd
from rbtool.data.locks import LOCK_FILE, FolderLock
from rbtool.data.steps import EPISODE_ID, Array, dotted
from rbtool.errors import InputError, nearest
from rbtool.formats.catalog import FORMATS, writable_formats
from rbtool.formats.export import Export
from rbtool.formats.minari_metadata import local_dataset
from rbtool.interrupts import uninterrupted
from rbtool.jobs.outputs import require_unused
from rbtool.logs.categories import with_shared_labels
from rbtool.options import (
    CountOrZero,
    Flag,
    PathArgument,
    Text,
    Wanted,
    as_list,
    check,
    entry_point,
)
from rbtool.sources import is_path, open_joined
from rbtool.wording import argument, as_typed

logger = logging.getLogger(__name__)

DEFAULT_VALIDATION_FRACTION = 0.1
OWN_FORMAT = "rbtool"
_UNWRITTEN_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".npz", ".pkl", ".pt")
_SET_ASIDE = "replaced"
"""The old target's name in the scratch folder, between the two renames that replace it."""
_ProperFraction = Annotated[float, pydantic.Field(gt=0, lt=1), Wanted("between 0 and 1")]


@entry_point
def convert(
    sources: Any,
    target: PathArgument,
    *,
    to: Text | None = None,
    schema: Any = None,
    allow_pickle: Flag = False,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    top: float | None = None,
    dedupe: Flag = False,
    drop: Text | Sequence[Text] = (),
    rename: Mapping[Text, Text] | None = None,
    validation: PathArgument | None = None,
    validation_fraction: float | None = None,
    split_by: Text | None = None,
    seed: int | None = None,
    compress: Flag = False,
    overwrite: Flag = False,
) -> dict[str, Any]:
    """Do what `rbtool convert` does, and return what `--json` prints.

    `sources` is any data that `load_dataset` takes, or a list of it.
    """
    filters = Filters(
        min_return=min_return,
        max_return=max_return,
        min_length=min_length,
        max_length=max_length,
        top=top,
        dedupe=dedupe,
    )
    split = _ValidationSplit.from_options(validation, split_by, validation_fraction, seed)
    given = as_list(sources)
    paths = [Path(one).expanduser() for one in (target, validation) if one is not None]
    _require_apart(given, schema, paths)
    targets = [ConvertTarget(path, to, overwrite=overwrite, compress=compress) for path in paths]
    datasets = with_shared_labels(open_joined(given, schema, allow_pickle=allow_pickle))

    with ExitStack() as stack:
        for one in targets:
            stack.enter_context(one.reserved())
        read = [
            MergeSource.read(dataset, targets[0].scratch / str(number), allow_pickle)
            for number, dataset in enumerate(datasets)
        ]
        summaries = [source.summary for source in read]
        fields = MergedFields(summaries, [drop] if isinstance(drop, str) else drop, rename or {})
        metadata = fields.metadata()
        stretches, dropped = _choose_steps(read, filters, split)
        _report_problems(read, fields, dedupe)

        outputs: list[dict[str, Any]] = []
        for one, (starts, stops) in zip(targets, stretches, strict=True):
            data = MergedSteps(one.path, metadata, read, fields, starts, stops)
            outputs.append(one.write(data, allow_pickle))
        for one in targets:
            one.publish()
    for loss in dict.fromkeys(loss for output in outputs for loss in output["lost"]):
        logger.warning(loss)
    return {
        "sources": [{"source": s.source, "format": s.format, "steps": s.steps} for s in summaries],
        "dropped_episodes": dropped,
        "target": outputs[0],
        "validation": outputs[1] if split else None,
    }


def _require_apart(sources: Sequence[Any], schema: Any, targets: Sequence[Path]) -> None:
    if not sources:
        raise InputError("convert needs a source and a target. Name both.")
    named = [Path(one).expanduser() for one in (*sources, schema) if is_path(one)]
    inputs = [one if one.exists() else local_dataset(one.as_posix()) or one for one in named]
    for position, target in enumerate(targets):
        require_apart(target, [*inputs, *targets[:position]])


@dataclass(frozen=True)
class _ValidationSplit:
    by: str
    fraction: float
    seed: int

    @classmethod
    def from_options(
        cls, validation: object, by: str | None, fraction: float | None, seed: int | None
    ) -> "_ValidationSplit | None":
        if validation is None:
            if any(one is not None for one in (by, fraction, seed)):
                raise InputError(
                    f"A split needs a second target. Pass {argument('validation', 'PATH')}."
                )
            return None
        by = by or "episode"
        if "=" in by and fraction is not None:
            raise InputError(
                f"{argument('split_by', by)} settles the split. Remove "
                f"{argument('validation_fraction')}."
            )
        if seed is not None and (by == "time" or "=" in by):
            raise InputError(
                f"{argument('split_by', by)} draws nothing at random. Remove {argument('seed')}."
            )
        fraction = DEFAULT_VALIDATION_FRACTION if fraction is None else fraction
        fraction = check(argument("validation_fraction"), fraction, _ProperFraction)
        return cls(by, fraction, check(argument("seed"), seed or 0, CountOrZero))

    def cuts(self, sources: Sequence[MergeSource], episodes: Episodes, kept: Array) -> Array:
        """Return for each episode how many of its first steps go to the main target."""
        datasets = [source.rows for source in sources]
        if self.by == "episode":
            return split_by_episode(episodes, kept, self.fraction, self.seed)
        if self.by == "time":
            return split_by_time(datasets, episodes, kept, self.fraction)
        name, has_value, value = self.by.partition("=")
        keys = [find_field(name, source.summary.fields) for source in sources]
        choice = value if has_value else self.fraction
        return split_by_field(datasets, episodes, kept, keys[0], choice, self.seed)


def _choose_steps(
    sources: Sequence[MergeSource], filters: Filters, split: _ValidationSplit | None
) -> tuple[list[tuple[Array, Array]], dict[str, int]]:
    """Return where each target starts and stops in each episode, and what the filters dropped."""
    lengths = np.concatenate([source.lengths for source in sources])
    zeros = np.zeros_like(lengths)
    for source in sources:
        if not source.has_episodes and (filters != Filters() or split or len(sources) > 1):
            raise InputError(
                f"The rows of {source.summary.source} form no episodes, so they cannot be merged, "
                "filtered or split. Give them episode ids or end flags."
            )
        if not source.has_episodes:
            return [(zeros, lengths)], {}
    episodes = Episodes.joined([source.summary.episodes for source in sources])
    kept, dropped = filters.select(episodes)
    if not kept.any():
        raise InputError(
            f"The filters leave no episode ({describe_dropped(dropped)}). Loosen them."
        )
    if split is None:
        return [(zeros, lengths * kept)], dropped
    cuts = split.cuts(sources, episodes, kept) * kept
    if not 0 < cuts.sum() < lengths[kept].sum():
        raise InputError(
            f"{argument('split_by', split.by)} leaves one of the two targets empty. Use another."
        )
    return [(zeros, cuts), (cuts, lengths * kept)], dropped


def _report_problems(sources: Sequence[MergeSource], fields: MergedFields, dedupe: bool) -> None:
    for source in sources:
        gone = {dotted(key) for key in source.summary.fields if key not in fields.new_keys}
        for problem in source.summary.problems:
            if problem.field in gone or (dedupe and problem.kind == "duplicate_episodes"):
                continue
            if problem.severity != "info":
                logger.warning(f"{source.summary.source}: {problem.message}")
            elif problem in source.rows.notes:
                logger.info(f"{source.summary.source}: {problem.message}")


class ConvertTarget:
    """A file or folder to create. Writing may fail, and only `publish` then puts it in place."""

    def __init__(self, path: Path, asked: str | None, *, overwrite: bool, compress: bool) -> None:
        format = _choose_format(path, asked)
        # Replacing a link would leave what it leads to as it was.
        self.path = path.resolve() if path.is_symlink() and format != OWN_FORMAT else path
        self.format, self._overwrite = format, overwrite
        self._compress = compress
        if compress:
            if format != OWN_FORMAT:
                raise InputError(
                    f"{argument('compress')} is for rbtool's own format, not {format}. Remove it."
                )
            require_zstd(argument("compress"))
        self._written: Path | None = None
        self._require_free()
        whole = path.absolute()
        self.scratch = whole.parent / f".{whole.name}.rbtool{PARTIAL_SUFFIX}"
        """A folder on the target's disk. Its fixed name lets a run clear a killed run's."""

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Lock the target against other conversions, and provide an empty `scratch`."""
        if self.scratch.is_symlink():
            raise InputError(
                f"{self.scratch} is a link, and rbtool needs that name for scratch. Remove it."
            )
        self._require_writable_parent()
        with FolderLock(self.scratch):
            self._clear_scratch()
            try:
                self._require_free()  # Again, since another may have finished meanwhile.
                yield
            finally:
                self._clear_scratch()
        with suppress(OSError):
            self.scratch.rmdir()

    def write(self, data: MergedSteps, allow_pickle: bool) -> dict[str, Any]:
        """Write the steps, and return what `--json` says of this target."""
        losses = []
        if self.format == OWN_FORMAT:
            self._write_buffer(data, allow_pickle)
        else:
            losses = self._write_foreign(data.as_export(self.format))
        episodes = len(data.lengths) if EPISODE_ID in data.fields else None
        counts = {"steps": int(data.lengths.sum()), "episodes": episodes}
        return {"path": str(self.path), "format": self.format, **counts, "lost": losses}

    def _write_buffer(self, data: MergedSteps, allow_pickle: bool) -> None:
        """Save the steps in rbtool's format, which commits them whole and needs no `publish`."""
        level = data.compression_level or self._compress * DEFAULT_LEVEL
        with FolderWriter(self.path) as folder:
            self._require_unused(folder)
            folder.replaces_dataset = True
            folder.commit(
                data.chunks(),
                metadata=data.metadata,
                buffer={"from_command": True},
                episodic=data.episodic,
                framing=Framing(True, level) if level else Framing(),
                allow_pickle=allow_pickle,
            )

    def _write_foreign(self, export: Export) -> list[str]:
        """Write the steps into `scratch`, and return what the format could not hold."""
        self._written = self.scratch / "target" / self.path.name
        self._written.parent.mkdir()
        losses = FORMATS[self.format].write(export, self._written)
        files = _files(self._written)
        for file in files.values():
            sync_file(file)
        for parent in {file.parent for file in files.values()}:
            sync_folder(parent)
        if self.path.is_dir() and (others := _files(self.path).keys() - files.keys()):
            raise InputError(
                f"{self.path} holds {min(others)}, which is no part of this {self.format} data, so "
                f"it is left as it is, even with {argument('overwrite', True)}. Use another name."
            )
        return losses

    def publish(self) -> None:
        if self._written is None:
            return
        if self.path.exists():
            shutil.copymode(self.path, self._written)
        with uninterrupted():
            if not self.path.is_dir():
                self._written.replace(self.path)
            elif not exchange(self._written, self.path):
                self.path.rename(self.scratch / _SET_ASIDE)
                self._written.replace(self.path)
        sync_folder(self.path.parent)

    def _clear_scratch(self) -> None:
        """Empty `scratch`, after putting back a target that was set aside and never replaced."""
        aside, new = self.scratch / _SET_ASIDE, self.scratch / "target" / self.path.name
        if aside.is_dir() and new.exists() and not self.path.exists():
            aside.rename(self.path)
        for entry in self.scratch.iterdir():
            if entry.is_symlink():
                entry.unlink()
            elif entry.name != LOCK_FILE:
                shutil.rmtree(entry, ignore_errors=True)

    def _require_writable_parent(self) -> None:
        """Refuse by the target's name, since the user has never heard of `scratch`."""
        parent = self.scratch.parent
        if parent.is_dir() and not os.access(parent, os.W_OK):
            try:
                tempfile.TemporaryFile(dir=parent).close()  # `access` does not say why.
            except OSError as error:
                raise InputError(
                    f"Cannot write {self.path} in {parent}: {error.strerror}. Use another folder."
                ) from error

    def _require_free(self) -> None:
        path, format = self.path, self.format
        if not path.exists():
            return
        if path.is_dir() != (format == OWN_FORMAT or FORMATS[format].writes_folder):
            kind, needed = ("folder", "file") if path.is_dir() else ("file", "folder")
            raise InputError(
                f"{path} is a {kind}, and {format} data is a {needed}. Use another name."
            )
        if format == OWN_FORMAT:
            self._require_unused(FolderWriter(path))
        elif Path.cwd().is_relative_to(path.resolve()):
            raise InputError(f"{format} data would replace the working folder. Name one inside it.")
        elif not self._overwrite and (path.is_file() or any(path.iterdir())):
            raise InputError(
                f"{path} already exists. Use another name, or pass {argument('overwrite', True)}."
            )

    def _require_unused(self, folder: FolderWriter) -> None:
        require_unused(
            self.path,
            is_own=folder.holds_save(),
            may_replace=self._overwrite,
            what="buffer",
            fix=argument("overwrite", True),
        )


def _choose_format(target: Path, asked: str | None) -> str:
    """Return the format that was asked for, or else the one that the target's suffix implies."""
    choices, suffix = [OWN_FORMAT, *writable_formats()], target.suffix.lower()
    if asked is not None:
        if asked not in choices:
            raise InputError(f"rbtool does not write '{asked}'. {nearest(asked, choices)}")
        return asked
    implied = [name for name in writable_formats() if suffix in FORMATS[name].suffixes]
    if len(implied) > 1:
        options = " or ".join(argument("to", name) for name in implied)
        raise InputError(f"{target} could be in more than one format. Pass {options}.")
    if not implied and suffix in _UNWRITTEN_SUFFIXES:
        raise InputError(
            f"rbtool writes no {suffix} files. Choose {as_typed('--to', '`to`')} from: "
            f"{', '.join(choices)}."
        )
    return implied[0] if implied else OWN_FORMAT


def _files(path: Path) -> dict[Path, Path]:
    """Return the files and links at or under a path, keyed by their paths relative to it."""
    found = path.rglob("*") if path.is_dir() else [path]
    return {
        file.relative_to(path): file for file in found if not file.is_dir() or file.is_symlink()
    }
