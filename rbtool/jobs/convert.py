"""Writing data in another format, merged, filtered and split."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.analysis.episodes import Episodes
from rbtool.analysis.selection import (
    Filters,
    describe_dropped,
    split_by_episode,
    split_by_field,
    split_by_time,
)
from rbtool.data.files import require_apart
from rbtool.data.steps import Array, dotted
from rbtool.errors import InputError, require_count
from rbtool.formats.minari.locations import local_dataset
from rbtool.jobs.converting.fields import Fields, find_field
from rbtool.jobs.converting.rows import Arranged
from rbtool.jobs.converting.sources import Source
from rbtool.jobs.converting.targets import Target, choose_format
from rbtool.jobs.joining import open_joined
from rbtool.jobs.sources import is_path

logger = logging.getLogger(__name__)

DEFAULT_VALIDATION_FRACTION = 0.1


def convert(
    sources: Any,
    target: str | os.PathLike[str],
    *,
    to: str | None = None,
    schema: Any = None,
    allow_pickle: bool = False,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    top: float | None = None,
    dedupe: bool = False,
    drop: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    validation: str | os.PathLike[str] | None = None,
    validation_fraction: float | None = None,
    split_by: str | None = None,
    seed: int | None = None,
    compress: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """What `rbtool convert --json` does and prints. `sources` is any data, or a list of it."""
    filters = Filters(
        min_return=min_return,
        max_return=max_return,
        min_length=min_length,
        max_length=max_length,
        top=top,
        dedupe=dedupe,
    )
    split = _Split.asked(validation, split_by, validation_fraction, seed)
    given = list(sources) if isinstance(sources, list | tuple) else [sources]
    paths = [Path(one).expanduser() for one in (target, validation) if one is not None]
    _require_apart(given, schema, paths)
    targets = [Target(path, choose_format(path, to), overwrite, compress) for path in paths]
    datasets = open_joined(given, schema, allow_pickle=allow_pickle)

    with ExitStack() as stack:
        for one in targets:
            stack.enter_context(one.reserved())
        read = [
            Source.read(dataset, targets[0].scratch / str(number), allow_pickle)
            for number, dataset in enumerate(datasets)
        ]
        summaries = [source.summary for source in read]
        fields = Fields(summaries, [drop] if isinstance(drop, str) else drop, rename or {})
        metadata, described = fields.metadata(), replace(summaries[0], fields=fields.statistics)
        stretches, dropped = _choose_steps(read, filters, split)
        _report_problems(read, fields, dedupe)

        outputs: list[dict[str, Any]] = []
        for one, (starts, stops) in zip(targets, stretches, strict=True):
            data = Arranged(one.path, metadata, read, fields, starts, stops)
            losses = one.write(data, described, allow_pickle)
            counts = {"steps": int(data.lengths.sum()), "episodes": _count_episodes(data, read)}
            outputs.append({"path": str(one.path), "format": one.format, **counts, "lost": losses})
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


@dataclass(frozen=True)
class _Split:
    by: str
    fraction: float
    seed: int

    @classmethod
    def asked(
        cls, validation: object, by: str | None, fraction: float | None, seed: int | None
    ) -> "_Split | None":
        if validation is None:
            if (by, fraction, seed) != (None, None, None):
                raise InputError("A split needs a second target. Pass --validation PATH.")
            return None
        by = by or "episode"
        if "=" in by and fraction is not None:
            raise InputError(f"--split-by {by} settles the split. Remove --validation-fraction.")
        if seed is not None and (by == "time" or "=" in by):
            raise InputError(f"--split-by {by} draws nothing at random. Remove --seed.")
        if fraction is not None and not 0 < fraction < 1:
            raise InputError(f"--validation-fraction must be between 0 and 1, not {fraction}.")
        require_count("--seed", seed or 0, minimum=0)
        return cls(by, fraction or DEFAULT_VALIDATION_FRACTION, seed or 0)

    def cuts(self, sources: Sequence[Source], episodes: Episodes, kept: Array) -> Array:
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
    sources: Sequence[Source], filters: Filters, split: _Split | None
) -> tuple[list[tuple[Array, Array]], dict[str, int]]:
    """For each target, where it starts and stops in each episode; and the episodes dropped."""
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
        raise InputError(f"--split-by {split.by} leaves one of the two targets empty. Use another.")
    return [(zeros, cuts), (cuts, lengths * kept)], dropped


def _count_episodes(data: Arranged, sources: Sequence[Source]) -> int | None:
    return len(data.lengths) if sources[0].has_episodes else None


def _report_problems(sources: Sequence[Source], fields: Fields, dedupe: bool) -> None:
    for source in sources:
        gone = {dotted(key) for key in source.summary.fields if key not in fields.new_keys}
        for problem in source.summary.problems:
            if problem.field in gone or (dedupe and problem.kind == "duplicate_episodes"):
                continue
            if problem.severity != "info":
                logger.warning(f"{source.summary.source}: {problem.message}")
            elif problem in source.rows.notes:
                logger.info(f"{source.summary.source}: {problem.message}")


def _require_apart(sources: Sequence[Any], schema: Any, targets: Sequence[Path]) -> None:
    if not sources:
        raise InputError("convert needs a source and a target. Name both.")
    named = [Path(one).expanduser() for one in (*sources, schema) if is_path(one)]
    inputs = [one if one.exists() else local_dataset(one.as_posix()) or one for one in named]
    for position, target in enumerate(targets):
        require_apart(target, [*inputs, *targets[:position]])
