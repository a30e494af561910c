"""What a sweep needs besides under submitit, whose jobs run and end one by one, out of sight."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from rbtool.cli.messages import say
from rbtool.errors import InputError, JobError, one_line

FOLDER = ".submitit"


def is_submitted(launcher: Any) -> bool:
    return "submitit" in launcher.get("_target_", "")


@contextmanager
def time_limit_interrupts(launcher: Any) -> Iterator[None]:
    """Around a job. Submitit answers its warning of the time limit by exiting, with no save."""
    if not is_submitted(launcher):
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
def all_jobs_awaited(scratch: Path) -> Iterator[None]:
    """Around the launcher, which gives up at the first job that was killed."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ not in ("UncompletedJobError", "FailedJobError"):
            raise
        jobs = [file.parent.name for file in (scratch / FOLDER).glob("*/*_submitted.pkl")]
        if not jobs:  # Slurm refused them.
            raise InputError(f"The jobs were not submitted: {one_line(error)}") from error
        on_slurm = any((scratch / FOLDER).glob("*/*_submission.sh"))
        for job in jobs:
            if on_slurm:
                import_module("submitit").SlurmJob(scratch / FOLDER / "%j", job).wait()
            else:
                with suppress(ChildProcessError):
                    os.waitpid(int(job), 0)  # A local job's id is that of a child process.
        raise JobError("A job ended without a result. See its log.") from None
    finally:
        if (scratch / FOLDER).exists():
            say(f"The jobs' logs are in {scratch / FOLDER}")
