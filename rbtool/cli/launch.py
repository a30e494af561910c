"""Launching `collect` or `train`: once, or as a sweep that ends with a table of its jobs.

This module imports Hydra and torch, so the commands import it only when they run.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from rbtool.cli.output import FAILED, print_groups, print_table, report_error, say, show_logs
from rbtool.config.compose import ConfigRequest, print_config, run_once
from rbtool.config.overrides import key_of, spelled, values_given
from rbtool.errors import InputError
from rbtool.evaluation.statistics import mean_interval
from rbtool.jobs.sweep import JobRecord, Sweep, SweepJob
from rbtool.wording import counted, number

_SCORE_NAMES = {"collect": "Data's return", "train": "Final policy's return"}


def with_paths(overrides: Sequence[str] | None, **paths: str | list[str] | None) -> list[str]:
    """Return the overrides, with one more for each flag such as `--out` that sets a config key."""
    overrides = list(overrides or ())
    for key, path in paths.items():
        if not path:
            continue
        if key in map(key_of, overrides):
            raise InputError(f"--{key} and {key}= are both given. Keep one.")
        is_list_of_one = isinstance(path, list) and len(path) == 1
        overrides.append(f"{key}={spelled(path[0] if is_list_of_one else path)}")
    return overrides


def is_sweep(request: ConfigRequest[Any], multirun: bool) -> bool:
    return multirun or "MULTIRUN" in values_given(request.overrides, "hydra.mode")


def launch(request: ConfigRequest[Any], job: SweepJob, multirun: bool, cfg: str | None) -> None:
    """Run a job once or as a sweep, or with `cfg` only print that part of its config."""
    if is_sweep(request, multirun) and request.resume is not None:
        raise InputError("--resume takes one run. Remove -m.")
    if cfg:
        print_config(request, cfg)
    elif is_sweep(request, multirun):
        _run_sweep(request, job)
    elif run_once(request, job).interrupted:
        raise KeyboardInterrupt


def _run_sweep(request: ConfigRequest[Any], job: SweepJob) -> None:
    sweep = Sweep(request, job, _display_job)
    try:
        sweep.run()
    finally:
        if sweep.logs:
            say(f"The jobs' logs are in {sweep.logs}")
        for record in sweep.records:
            if record.status == "failed" and record.is_submitted:
                say(f"Error in {record.out}: {record.error}")
        if sweep.records:
            _print_jobs(request.kind.command, sweep.records)
    if any(record.status != "done" for record in sweep.records):
        raise typer.Exit(FAILED)


@contextmanager
def _display_job(heading: str) -> Iterator[None]:
    """Show a job's messages and its error at once, in whichever process it runs."""
    say(heading)
    try:
        with show_logs():
            yield
    except Exception as error:
        report_error(error)
        raise


def _print_jobs(command: str, records: Sequence[JobRecord]) -> None:
    failed = sum(record.status in ("failed", "killed") for record in records)
    print(f"Sweep of {counted(len(records), 'job')}, {failed} failed")
    common = set.intersection(*(set(record.overrides) for record in records))
    has_winners = any(record.winner for record in records)
    rows = [("Folder", "Settings", "Status", *["Kept"] * has_winners, _SCORE_NAMES[command])]
    scores: dict[tuple[str, ...], list[float]] = {}
    for record in records:
        settings = [one for one in record.overrides if one not in common]
        kept = [record.winner or "-"] * has_winners
        rows.append((record.out, " ".join(settings), record.status, *kept, number(record.score)))
        if record.status == "done" and record.score is not None:
            besides_seed = tuple(one for one in settings if key_of(one) != "seed")
            scores.setdefault(besides_seed, []).append(record.score)
    print_table(rows, right_from=len(rows[0]) - 1)

    done = [record for record in records if record.status == "done"]
    if command == "train" and done and not scores:
        print(f"To rank them on their data: rbtool evaluate {Path(done[0].out).parent}")
    if any(len(own) > 1 for own in scores.values()):
        groups = [(settings, mean_interval(own)) for settings, own in scores.items()]
        print_groups(_SCORE_NAMES[command], groups)
