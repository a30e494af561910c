"""Running a sweep through Hydra's sweeper and launcher, and summing it up."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from traceback import format_exception
from typing import Any, NamedTuple

import typer
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from rbtool.cli import submitted
from rbtool.cli.display import print_groups, print_table
from rbtool.cli.messages import FAILED, report_error, say, show_logs
from rbtool.cli.shared_stop import SharedStop
from rbtool.config.composing import run_with_hydra
from rbtool.config.overrides import key_of, values_given
from rbtool.config.variables import concealed
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.files import CONFIG_FILE, make_folder, replace_file
from rbtool.errors import InputError, one_line
from rbtool.evaluation.scores import mean_interval
from rbtool.jobs.outputs import output_folder
from rbtool.jobs.run_groups import read_sweeps, record_sweep
from rbtool.wording import counted, number

_SCORES = {"collect": "Data's return", "train": "Final policy's return"}
_SWEEPERS_RESULT = "optimization_results.yaml"
_KILLED = "Its process ended without a result, as when it is killed for lack of memory or time."


class Outcome(NamedTuple):
    interrupted: bool
    score: float | None


Job = Callable[[dict[str, Any]], Outcome]
"""Runs one config, and prints its result."""


def sweep(command: str, job: Job, overrides: Sequence[str], flags: Sequence[str]) -> None:
    with _folders(command, overrides) as (default_out, scratch):
        swept = frozenset(
            key_of(one) for one in overrides if len(values_given([one], key_of(one))) > 1
        )
        task, stop = _Task(job, default_out, scratch, swept), SharedStop(scratch / "stop")
        try:
            with stop.passed_on(), submitted.all_jobs_awaited(scratch):
                run_with_hydra(command, task, overrides, flags, scratch)
        finally:
            files = sorted(scratch.glob("job-*.json"), key=lambda file: int(file.stem[4:]))
            records = [json.loads(file.read_bytes()) for file in files]
            for record in records:
                if record["status"] == "failed" and record["is_submitted"]:  # Out of sight.
                    say(f"Error in {record['out']}: {record['error']}")
            _keep_records(records, default_out)
            _print_results(command, records)
        if stop.is_set():
            raise KeyboardInterrupt
    if any(record["status"] != "done" for record in records):
        raise typer.Exit(FAILED)


@contextmanager
def _folders(command: str, overrides: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    """The sweep's folder, and one in it for Hydra, where other machines can reach it too."""
    named = values_given(overrides, "out")
    is_plain = len(named) == 1 and named[0] and "${" not in str(named[0])
    with output_folder(
        Path(str(named[0])).expanduser() if is_plain else None, command, "sweep"
    ) as out:
        _require_free(out)
        had_sweep = bool(read_sweeps(out)) or (out / "0").is_dir()
        created = make_folder(out)
        scratch = Path(tempfile.mkdtemp(prefix=".hydra-", dir=out)).absolute()
        try:
            yield out, scratch
        finally:
            for verdict in scratch.glob(_SWEEPERS_RESULT):
                is_users = (out / verdict.name).exists() and not had_sweep
                verdict.replace(out / ("sweep_" * is_users + verdict.name))
            if not (scratch / submitted.FOLDER).exists():  # Or it has the jobs' only logs.
                shutil.rmtree(scratch, ignore_errors=True)
            with suppress(OSError):
                for folder in created:
                    folder.rmdir()


def _require_free(out: Path) -> None:
    if any((out / name).exists() for name in (MANIFEST_FILE, CONFIG_FILE)):
        raise InputError(f"{out} holds a buffer or a run. Give the sweep its own out.")
    read_sweeps(out)  # Refuses a file of the user's that has the record's name.


@dataclass(frozen=True)
class _Task:
    """A launcher may run it in another process, so each job leaves its record in a file."""

    job: Job
    default_out: Path
    scratch: Path
    swept_keys: frozenset[str]

    def __call__(self, config: dict[str, Any], unresolved: Exception | None = None) -> float:
        """Gives the score, for a sweeper that optimises.

        Args:
            unresolved: Why this job has no config, in which case it is recorded as failed.
        """
        hydra = HydraConfig.get()
        out = Path(str(config.get("out") or self.default_out), str(hydra.job.num)).expanduser()
        overrides: Any = OmegaConf.to_container(hydra.overrides.task, resolve=False)
        is_submitted = submitted.is_submitted(hydra.launcher)
        record = {
            "number": hydra.job.num,
            "out": str(out),
            "overrides": overrides,
            "is_submitted": is_submitted,
        }

        def note(status: str, score: float | None = None, error: str = "", trace: str = "") -> None:
            texts = {"error": error, "traceback": trace}
            cause = {name: concealed(text) or None for name, text in texts.items()}
            content = json.dumps(record | {"status": status, "score": score, **cause})
            replace_file(self.scratch / f"job-{hydra.job.num}.json", content.encode())

        stop = SharedStop(self.scratch / "stop")
        if stop.is_set():
            note("not run")
            return math.nan
        note("killed", error=_KILLED)  # Unless it lives to say otherwise.
        shown = (one for one in overrides if key_of(one) in self.swept_keys)
        say(f"Job {hydra.job.num}: {' '.join(shown)}".removesuffix(": "))
        try:
            if unresolved is not None:
                raise unresolved
            with show_logs(), stop.obeyed(), submitted.time_limit_interrupts(hydra.launcher):
                _require_free(out.parent)
                outcome = self.job({**config, "out": str(out)})
        except KeyboardInterrupt:
            outcome = Outcome(True, None)
        except Exception as error:
            report_error(error)
            trace = "" if isinstance(error, InputError) else "".join(format_exception(error))
            note("failed", error=one_line(error), trace=trace)
            return math.nan
        note("interrupted" if outcome.interrupted else "done", outcome.score)
        if outcome.interrupted and not is_submitted:  # There, a scheduler ends single jobs.
            stop.set()
        return math.nan if outcome.score is None else outcome.score


def _keep_records(records: Sequence[Mapping[str, Any]], default_out: Path) -> None:
    """Write each job's outcome beside its folder, or in the sweep's if that cannot be made."""
    by_folder: dict[Path, list[dict[str, Any]]] = {}
    for record in records:
        folder = Path(record["out"]).parent
        try:
            _require_free(folder)
            make_folder(folder)
        except InputError:
            folder = default_out
        score = record["score"] if math.isfinite(record["score"] or 0) else None
        job = {name: record[name] for name in ("number", "overrides", "status", "error")}
        job |= {"score": score, "traceback": record["traceback"]}
        by_folder.setdefault(folder, []).append(job)
    for folder, jobs in by_folder.items():
        record_sweep(folder, jobs)


def _print_results(command: str, records: Sequence[Mapping[str, Any]]) -> None:
    if not records:
        return
    failed = sum(record["status"] in ("failed", "killed") for record in records)
    print(f"Sweep of {counted(len(records), 'job')}, {failed} failed")
    common = set.intersection(*(set(record["overrides"]) for record in records))
    settings = [[one for one in record["overrides"] if one not in common] for record in records]
    rows = [
        (record["out"], " ".join(own), record["status"], number(record["score"]))
        for record, own in zip(records, settings, strict=True)
    ]
    print_table([("Folder", "Settings", "Status", _SCORES[command]), *rows], right_from=3)
    done = [record for record in records if record["status"] == "done"]
    if command == "train" and done and all(record["score"] is None for record in done):
        print(f"To rank them on their data: rbtool evaluate {Path(done[0]['out']).parent}")

    scores: dict[tuple[str, ...], list[float]] = {}
    for record, own in zip(records, settings, strict=True):
        if record["status"] == "done" and record["score"] is not None:
            besides_seed = tuple(one for one in own if key_of(one) != "seed")
            scores.setdefault(besides_seed, []).append(record["score"])
    if any(len(own) > 1 for own in scores.values()):
        print_groups(_SCORES[command], [(name, mean_interval(own)) for name, own in scores.items()])
