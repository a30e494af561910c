"""A sweep: one job for each combination of overrides, through Hydra's launcher.

A launcher may run the jobs in other processes or on other machines. So they share nothing but a
scratch folder, where each job leaves its record, and where a file tells them all to stop.
`Sweep` comes first, then one job, stopping, and what the submitit launcher needs. The rest is what
a sweep leaves behind: the record of its jobs, and its runs as `evaluate` compares them.
"""

import json
import logging
import math
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from traceback import format_exception
from typing import Any, NamedTuple, TypeAlias

from hydra.core.hydra_config import HydraConfig
from typing_extensions import TypedDict

from rbtool.config.compose import ConfigRequest, check_config, job_overrides, run_each
from rbtool.config.earlier_runs import run_config
from rbtool.config.overrides import key_of, values_given
from rbtool.config.resolved import ResolvedConfig, concealed
from rbtool.data.damage import DECODING_ERRORS
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.files import CONFIG_FILE, JOBS_FILE, SWEEP_FILE, make_folder, replace_file
from rbtool.data.metadata import leaves
from rbtool.data.values import Reference
from rbtool.errors import InputError, JobError, one_line
from rbtool.evaluation.comparison import ScoredRun
from rbtool.interrupts import on_stop_signals
from rbtool.jobs.outputs import output_folder
from rbtool.models.policy import Policy
from rbtool.options import check
from rbtool.training.run import Run
from rbtool.wording import listed, on_command_line

logger = logging.getLogger(__name__)

_FORMAT, _VERSION = "rbtool-sweep", 1
_MOST_ANCESTORS = 8
_KEYS_OF_ONE_RUN = ("seed", "out", "logger")
_REPORTING_KEYS = ("log_every", "checkpoint_every")
_EVALUATING_KEYS = ("eval_every", "eval_episodes")
_STOP_FILE = "stop"
_SUBMITIT_FOLDER = ".submitit"
_SWEEPERS_RESULT = "optimization_results.yaml"
_SECONDS_BETWEEN_LOOKS = 0.2
_KILLED = "Its process ended without a result, as when it is killed for lack of memory or time."


class JobOutcome(NamedTuple):
    interrupted: bool
    score: float | None
    """The mean return of the data or of the final policy, if there is one."""
    winner: str | None = None
    """The candidate that `agent=auto` kept."""


SweepJob: TypeAlias = Callable[[Any], JobOutcome]
"""A function that runs one checked config."""
JobDisplay: TypeAlias = Callable[[str], AbstractContextManager[None]]
"""Given a job's heading, it is entered around the job to show its messages and its error."""


@dataclass
class JobRecord:
    """How one job of a sweep ended."""

    number: int
    out: str
    overrides: list[str]
    is_submitted: bool
    """Whether it ran under submitit, where its output goes to a log and not to the terminal."""
    status: str = "not run"
    score: float | None = None
    winner: str | None = None
    error: str | None = None
    traceback: str | None = None


class Sweep:
    """A sweep to run. Its attributes say how the jobs ended, even after `run` has raised."""

    def __init__(self, request: ConfigRequest[Any], job: SweepJob, display: JobDisplay) -> None:
        self._request, self._job, self._display = request, job, display
        self.records: list[JobRecord] = []
        self.logs: Path | None = None
        """The folder of the jobs' logs, if the launcher keeps any."""

    def run(self) -> None:
        """Run every job, whether or not others fail. Raise `KeyboardInterrupt` if it is stopped."""
        with self._folders() as (out, scratch):
            runner = _JobRunner(self._request, self._job, self._display, out, scratch)
            try:
                with _signals_stop_jobs(scratch / _STOP_FILE), _all_submitted_awaited(scratch):
                    run_each(self._request, runner, scratch)
            finally:
                files = scratch.glob("job-*.json")
                records = [JobRecord(**json.loads(file.read_bytes())) for file in files]
                self.records = sorted(records, key=lambda record: record.number)
                self._save_records(out)
            if (scratch / _STOP_FILE).exists():
                raise KeyboardInterrupt

    @contextmanager
    def _folders(self) -> Iterator[tuple[Path, Path]]:
        """Make the sweep's folder, and a scratch folder in it, which other machines can reach."""
        named = values_given(self._request.overrides, "out")
        is_one_path = len(named) == 1 and named[0] and "${" not in str(named[0])
        wanted = Path(str(named[0])).expanduser() if is_one_path else None
        with output_folder(wanted, self._request.kind.command, "sweep") as out:
            _require_free(out)
            had_sweep = bool(read_sweeps(out)) or (out / "0").is_dir()
            created = make_folder(out)
            scratch = Path(tempfile.mkdtemp(prefix=".hydra-", dir=out)).absolute()
            try:
                yield out, scratch
            finally:
                for result in scratch.glob(_SWEEPERS_RESULT):
                    is_users = (out / result.name).exists() and not had_sweep
                    result.replace(out / (f"sweep_{result.name}" if is_users else result.name))
                if (scratch / _SUBMITIT_FOLDER).exists():
                    self.logs = scratch / _SUBMITIT_FOLDER
                else:
                    shutil.rmtree(scratch, ignore_errors=True)
                with suppress(OSError):  # Only a folder that has stayed empty is removed.
                    for folder in created:
                        folder.rmdir()

    def _save_records(self, default_out: Path) -> None:
        """Record each job beside its folder, or in the sweep's if that place cannot be used."""
        by_folder: dict[Path, list[dict[str, Any]]] = {}
        for record in self.records:
            folder = Path(record.out).parent
            try:
                _require_free(folder)
                make_folder(folder)
            except InputError:
                folder = default_out
            job = asdict(record)
            del job["out"], job["is_submitted"]
            if not math.isfinite(record.score or 0):
                job["score"] = None
            by_folder.setdefault(folder, []).append(job)
        for folder, jobs in by_folder.items():
            record_sweep(folder, jobs)


def _require_free(out: Path) -> None:
    if any((out / name).exists() for name in (MANIFEST_FILE, CONFIG_FILE)):
        raise InputError(f"{out} holds a buffer or a run. Give the sweep its own out.")
    read_sweeps(out)  # This refuses a file of the user's that has the record's name.


@dataclass(frozen=True)
class _JobRunner:
    """What the launcher calls for each job, in this process or in another."""

    request: ConfigRequest[Any]
    job: SweepJob
    display: JobDisplay
    default_out: Path
    scratch: Path

    def __call__(self, resolved: ResolvedConfig | InputError) -> float:
        """Run one job and leave its record. Return its score, for a sweeper that optimises."""
        hydra, stop_file = HydraConfig.get(), self.scratch / _STOP_FILE
        parent = None if isinstance(resolved, InputError) else resolved.values.get("out")
        out = Path(str(parent or self.default_out), str(hydra.job.num)).expanduser()
        overrides = job_overrides(hydra)
        record = JobRecord(hydra.job.num, str(out), overrides, _is_submitit(hydra.launcher))
        if stop_file.exists():
            self._leave(record, "not run")
            return math.nan
        self._leave(record, "killed", error=_KILLED)  # This stands unless the job lives to end.
        try:
            with on_command_line(), self.display(self._heading(record)):
                if isinstance(resolved, InputError):
                    raise resolved
                with _stopped_by(stop_file), _time_limit_interrupts(hydra.launcher):
                    _require_free(out.parent)
                    config = check_config(self.request, resolved.with_keys({"out": str(out)}))
                    outcome = self.job(config)
        except KeyboardInterrupt:
            outcome = JobOutcome(interrupted=True, score=None)
        except Exception as error:
            trace = "" if isinstance(error, InputError) else "".join(format_exception(error))
            self._leave(record, "failed", error=one_line(error), trace=trace)
            return math.nan
        record.score, record.winner = outcome.score, outcome.winner
        self._leave(record, "interrupted" if outcome.interrupted else "done")
        if outcome.interrupted and not record.is_submitted:  # A scheduler ends jobs one by one.
            stop_file.touch()
        return math.nan if outcome.score is None else outcome.score

    def _heading(self, record: JobRecord) -> str:
        """Name a job by its number, and by its values of the keys that the sweep varies."""
        given = self.request.overrides
        swept = {key_of(one) for one in given if len(values_given([one], key_of(one))) > 1}
        own = " ".join(one for one in record.overrides if key_of(one) in swept)
        return f"Job {record.number}: {own}" if own else f"Job {record.number}"

    def _leave(self, record: JobRecord, status: str, error: str = "", trace: str = "") -> None:
        record.status = status
        record.error, record.traceback = concealed(error) or None, concealed(trace) or None
        content = json.dumps(asdict(record)).encode()
        replace_file(self.scratch / f"job-{record.number}.json", content)


@contextmanager
def _signals_stop_jobs(stop_file: Path) -> Iterator[None]:
    """Answer a first signal by making the stop file, and only a second one by raising.

    A launcher that is itself interrupted would kill its workers before they had saved.
    """
    signalled = False

    def pass_on(_: int) -> None:
        nonlocal signalled
        if signalled:
            raise KeyboardInterrupt
        signalled = True
        stop_file.touch()

    with on_stop_signals(pass_on):
        yield


@contextmanager
def _stopped_by(stop_file: Path) -> Iterator[None]:
    """Interrupt a job once, at a signal or when the stop file appears, so that it can save."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread can be interrupted.
        return
    over = threading.Event()

    def interrupt(_: int) -> None:
        if not over.is_set():
            over.set()
            raise KeyboardInterrupt

    def watch() -> None:
        while not over.wait(_SECONDS_BETWEEN_LOOKS):
            if stop_file.exists():
                signal.raise_signal(signal.SIGTERM)

    watcher = threading.Thread(target=watch, name="rbtool-stop", daemon=True)
    with on_stop_signals(interrupt):
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()


def _is_submitit(launcher: Any) -> bool:
    return "submitit" in launcher.get("_target_", "")


@contextmanager
def _time_limit_interrupts(launcher: Any) -> Iterator[None]:
    """Let a job save at the warning of its time limit, which submitit would answer by exiting."""
    if not _is_submitit(launcher):
        yield
        return
    if launcher.get("max_num_timeout"):
        raise InputError(
            "hydra.launcher.max_num_timeout would start a job anew at its time limit. Leave it "
            "out, and carry on with --resume."
        )
    warning = getattr(signal, f"SIG{import_module('submitit').JobEnvironment.USR_SIG}")
    handler = signal.signal(warning, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(warning, handler)


@contextmanager
def _all_submitted_awaited(scratch: Path) -> Iterator[None]:
    """Wait for all of submitit's jobs, although its launcher gives up at the first killed one."""
    folder = scratch / _SUBMITIT_FOLDER
    try:
        yield
    except Exception as error:
        if type(error).__name__ not in ("UncompletedJobError", "FailedJobError"):
            raise
        jobs = [file.parent.name for file in folder.glob("*/*_submitted.pkl")]
        if not jobs:  # Slurm refused them.
            raise InputError(f"The jobs were not submitted: {one_line(error)}") from error
        on_slurm = any(folder.glob("*/*_submission.sh"))
        for job in jobs:
            if on_slurm:
                import_module("submitit").SlurmJob(folder / "%j", job).wait()
            else:
                with suppress(ChildProcessError):
                    os.waitpid(int(job), 0)  # A local job's id is that of a child process.
        raise JobError("A job ended without a result. See its log.") from None


class _RecordedJob(TypedDict):
    """The keys of a job in a sweep's record that reading it relies on."""

    number: int
    status: str


def read_sweeps(folder: Path) -> list[list[dict[str, Any]]]:
    """Return the jobs of each sweep that has run in a folder, the latest sweep first."""
    path = folder / SWEEP_FILE
    if not path.exists():
        return []
    try:
        record = json.loads(path.read_bytes())
        if (record["format"], record["version"]) == (_FORMAT, _VERSION):
            sweeps = [record["jobs"], *record["earlier"]]
            check("jobs", sweeps, list[list[_RecordedJob]], exact=True)
            return sweeps
    except (OSError, *DECODING_ERRORS):
        pass
    raise InputError(
        f"{path} is not a record of a sweep that this rbtool wrote, and a sweep needs that name. "
        "Move it away, or use another folder."
    )


def record_sweep(folder: Path, jobs: Sequence[Mapping[str, Any]]) -> None:
    """Write a sweep's record, which keeps those of earlier sweeps, and the list of its jobs."""
    earlier, listed = read_sweeps(folder), _listed_jobs(folder)
    if listed and not earlier:  # Release 0.1.0 kept only the list, of the jobs that ran.
        earlier = [[{"number": number, "status": "done"} for number in listed]]
    record = {"format": _FORMAT, "version": _VERSION, "jobs": jobs, "earlier": earlier}
    replace_file(folder / SWEEP_FILE, json.dumps(record, indent=1).encode())
    if listed or not os.path.lexists(folder / JOBS_FILE):
        replace_file(folder / JOBS_FILE, "".join(f"{job['number']}\n" for job in jobs).encode())


def _listed_jobs(folder: Path) -> list[int]:
    """Return the numbers in the list of jobs, or none if a sweep did not write that file."""
    path, sweeps = folder / JOBS_FILE, read_sweeps(folder)
    lines = path.read_bytes().splitlines() if path.is_file() else []
    numbers = [int(line) for line in lines if line.isdigit()]
    if sweeps:
        is_own = any(numbers == [job["number"] for job in jobs] for jobs in sweeps)
    else:
        is_own = all(Run(folder / str(number)).has_config for number in numbers)
    return numbers if is_own and len(numbers) == len(lines) else []


def runs_in(path: Path) -> list[Path]:
    """Return the runs in a sweep's folder, or the path itself if it is anything else."""
    if not path.is_dir() or Run(path).has_config:
        return [path]
    found = {job for job in path.iterdir() if job.name.isdecimal()}
    # A job that failed early has left no folder.
    found |= {path / str(job["number"]) for jobs in read_sweeps(path)[:1] for job in jobs}
    jobs = sorted(found, key=lambda job: int(job.name))
    if latest := _latest_saved_jobs(path):
        own = [job for job in jobs if int(job.name) in latest]
        _warn_of_left_out(jobs, own, "failed, never ran or is from an earlier sweep")
        jobs = own
    trained = [job for job in jobs if Run(job).has_policy()]
    if not trained:
        inner = (one for one in sorted(path.iterdir()) if one.is_dir() and one not in found)
        if names := [str(one) for one in inner if Run(one).has_config or read_sweeps(one)]:
            raise InputError(
                f"{path} is neither a run nor a sweep. Name those that it holds: {listed(names)}."
            )
        return [path]
    _warn_of_left_out(jobs, trained, "has no policy")
    return trained


def _latest_saved_jobs(folder: Path) -> list[int]:
    """Return the numbers of the jobs that saved something, in the latest sweep that had any."""
    sweeps = read_sweeps(folder)
    for jobs in sweeps:
        if ran := [job["number"] for job in jobs if job["status"] in ("done", "interrupted")]:
            return ran
    return [] if sweeps else _listed_jobs(folder)


def _warn_of_left_out(jobs: list[Path], kept: list[Path], reason: str) -> None:
    for job in jobs:
        if job not in kept:
            logger.warning(f"{job} {reason}, so it is left out.")


def as_scored(
    run: Run, policy: Policy, report: Mapping[str, Any], metrics: Sequence[Mapping[str, str]]
) -> ScoredRun:
    """Describe a run for a comparison, given what `evaluate` has found for it."""
    config: dict[str, Any] = {"run": str(run)}
    saved, fingerprints = run_config(run), tuple(policy.metadata.get("fingerprints", ()))
    if run.has_config:
        config = _shared_by_seeds(run)
        if not saved.get("data"):  # Data in memory is known only by its fingerprints.
            config["data"] = " ".join(one[:8] for one in fingerprints) or None
    # Evaluating makes no difference to training, but it does choose the best policy.
    unimportant = _REPORTING_KEYS + (() if report["checkpoint"] == "best" else _EVALUATING_KEYS)
    if isinstance(loop := config.get("train"), Mapping):
        config["train"] = {key: one for key, one in loop.items() if key not in unimportant}
    stopped_at = None if report["finished"] else report["updates"]
    config |= {"checkpoint": report["checkpoint"], "stopped_at": stopped_at}
    # A config has only the names of objects, and two lambdas share theirs.
    config["digest"] = policy.metadata.get("digests") or {}
    target = agent.get("_target_") if isinstance(agent := saved.get("agent"), Mapping) else None
    agent_class = str(target or policy.metadata.get("agent", "Policy"))
    return ScoredRun(report, config, saved.get("seed"), agent_class, fingerprints, metrics)


def _shared_by_seeds(run: Run, ancestors: int = _MOST_ANCESTORS) -> dict[str, Any]:
    """Return what runs must share to count as seeds of one config, with any `init_from` run's."""
    config = {key: one for key, one in run_config(run).items() if key not in _KEYS_OF_ONE_RUN}
    settings = [config.get(section) for section in ("agent", "train", "buffer", "sampler")]
    if any(isinstance(value, Reference) for _, value in leaves(settings)):
        config["run"] = str(run.folder)  # The variable may have had another value in each run.
    parent = Path(str(config.get("init_from")))
    if config.get("init_from") and ancestors and Run(parent).has_config:
        config["init_from"] = _shared_by_seeds(Run(parent), ancestors - 1)
        data = config.get("data")
        paths = data if isinstance(data, list) else [data]
        config["data"] = [one for one in paths if one and not Path(str(one)).is_relative_to(parent)]
    return config
