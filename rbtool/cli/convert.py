"""`rbtool convert`: merge, filter, split or repair data, or change its format."""

from typing import Annotated, Any

import typer

from rbtool.cli.flags import AllowPickle, AsJson, SchemaFile, option
from rbtool.cli.output import print_facts, print_json
from rbtool.errors import InputError
from rbtool.formats.catalog import writable_formats
from rbtool.wording import counted

EPILOG = """\b
Examples:
  rbtool convert logs/*.csv data/plant --schema schema.yaml
  rbtool convert data/hopper datasets/hopper-medium-v0 --to minari
  rbtool convert a.hdf5 b.hdf5 best.parquet --top 0.1 --drop infos
  rbtool convert data/plant data/fit --validation data/check --split-by time
"""


def convert(
    paths: Annotated[list[str], typer.Argument(metavar="SOURCE... TARGET", hidden=True)],
    to: Annotated[
        str | None,
        option("FORMAT", f"Write rbtool (the default), {', '.join(writable_formats())}."),
    ] = None,
    schema: SchemaFile = None,
    allow_pickle: AllowPickle = False,
    min_return: Annotated[
        float | None, option("R", "Keep episodes with a return of at least R.")
    ] = None,
    max_return: Annotated[
        float | None, option("R", "Keep episodes with a return of at most R.")
    ] = None,
    min_length: Annotated[int | None, option("N", "Keep episodes of at least N steps.")] = None,
    max_length: Annotated[int | None, option("N", "Keep episodes of at most N steps.")] = None,
    top: Annotated[
        float | None,
        option("SHARE", "Keep this share of the episodes, those with the best returns."),
    ] = None,
    dedupe: Annotated[
        bool, typer.Option("--dedupe", help="Drop episodes that repeat an earlier one.")
    ] = False,
    drop: Annotated[list[str] | None, option("FIELD", "Leave a field out. Repeatable.")] = None,
    rename: Annotated[list[str] | None, option("OLD=NEW", "Rename a field. Repeatable.")] = None,
    validation: Annotated[
        str | None, option("PATH", "Hold some steps out, and write them to PATH.")
    ] = None,
    validation_fraction: Annotated[
        float | None, option("SHARE", "The share to hold out; by default 0.1.")
    ] = None,
    split_by: Annotated[
        str | None, option("HOW", "Hold out by episode (the default), time, FIELD or FIELD=VALUE.")
    ] = None,
    seed: Annotated[int | None, option("N", "The seed of a random split; by default 0.")] = None,
    compress: Annotated[
        bool, typer.Option("--compress", help="Compress images with zstd, in rbtool's own format.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a target that already exists.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Merge, filter, split or repair data, or change its format.

    Log files are joined into one log, and other sources are merged.
    """
    from rbtool.analysis.selection import describe_dropped
    from rbtool.jobs.convert import convert

    # `collect` and `train` spell it so, and it would otherwise be taken for the target's name.
    overwrite |= "overwrite=true" in paths
    *sources, target = [path for path in paths if path != "overwrite=true"] or [""]
    new_names: dict[str, str] = {}
    for pair in rename or ():
        old, has_new, new = pair.partition("=")
        if not has_new:
            raise InputError(f"--rename takes OLD=NEW, not '{pair}'.")
        if new_names.setdefault(old, new) != new:
            raise InputError(f"--rename gives '{old}' two names. Keep one.")
    report = convert(
        sources,
        target,
        to=to,
        schema=schema,
        allow_pickle=allow_pickle,
        min_return=min_return,
        max_return=max_return,
        min_length=min_length,
        max_length=max_length,
        top=top,
        dedupe=dedupe,
        drop=drop or (),
        rename=new_names,
        validation=validation,
        validation_fraction=validation_fraction,
        split_by=split_by,
        seed=seed,
        compress=compress,
        overwrite=overwrite,
    )
    if as_json:
        print_json(report)
        return
    steps = sum(source["steps"] for source in report["sources"])
    print_facts(
        f"Converted {counted(steps, 'step')} from {counted(len(report['sources']), 'source')}",
        {
            "Saved to": _describe(report["target"]),
            "Validation": report["validation"] and _describe(report["validation"]),
            "Episodes dropped": describe_dropped(report["dropped_episodes"]) or None,
        },
    )


def _describe(output: dict[str, Any]) -> str:
    episodes = f" in {counted(output['episodes'], 'episode')}" if output["episodes"] else ""
    return f"{output['path']} ({output['format']}): {counted(output['steps'], 'step')}{episodes}"
