"""Running a job once, or once for each config of a sweep."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import typer
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from rbtool.cli.display import counted, print_table
from rbtool.cli.messages import FAILED, report_error, say
from rbtool.config.composing import quoted, run_with_hydra
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.files import CONFIG_FILE
from rbtool.errors import InputError
from rbtool.jobs.outputs import output_folder

Job = Callable[[dict[str, Any]], bool]
"""Runs one config and prints its result. Returns whether it was interrupted."""


def launch(
    command: str,
    job: Job,
    overrides: list[str] | None,
    paths: Mapping[str, str | None],
    flags: Mapping[str, str | bool | None],
) -> None:
    """`paths` are config keys that flags set, and `flags` are Hydra's own."""
    overrides = list(overrides or ())
    for key, path in paths.items():
        if path is not None:
            if any(override.startswith(f"{key}=") for override in overrides):
                raise InputError(f"--{key} and {key}= are both given. Keep one.")
            overrides.append(f"{key}={quoted(path)}")
    given = [f"--{name}" if on is True else f"--{name}={on}" for name, on in flags.items() if on]
    with ExitStack() as stack:
        launcher = _Launcher(command, job, {_key(one) for one in overrides if "," in one}, stack)
        run_with_hydra(command, launcher.run, overrides, given)
    launcher.finish()


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


@dataclass
class _Launcher:
    command: str
    job: Job
    swept_keys: set[str]
    stack: ExitStack
    default_out: Path | None = None
    outcomes: list[tuple[str, str, str]] = field(default_factory=list)

    def run(self, config: dict[str, Any]) -> None:
        hydra = HydraConfig.get()
        if hydra.mode is not RunMode.MULTIRUN:
            self._run_job(config)
            return
        swept = " ".join(one for one in hydra.overrides.task if _key(one) in self.swept_keys)
        out = Path(str(config.get("out") or self._default_out()), str(hydra.job.num))
        if any((out.parent / name).exists() for name in (MANIFEST_FILE, CONFIG_FILE)):
            raise InputError(f"{out.parent} holds a buffer or a run. Give the sweep its own out.")
        say(f"Job {hydra.job.num}: {swept}")
        try:
            self._run_job({**config, "out": str(out)})
            self.outcomes.append((str(out), "done", swept))
        except Exception as error:
            report_error(error)
            self.outcomes.append((str(out), "failed", swept))

    def finish(self) -> None:
        if self.outcomes:
            failed = sum(status == "failed" for _, status, _ in self.outcomes)
            print(f"Sweep of {counted(len(self.outcomes), 'job')}, {failed} failed")
            print_table(self.outcomes)
            if failed:
                raise typer.Exit(FAILED)

    def _run_job(self, config: dict[str, Any]) -> None:
        if self.job(config):
            raise KeyboardInterrupt

    def _default_out(self) -> Path:
        if self.default_out is None:
            self.default_out = self.stack.enter_context(output_folder(None, self.command, "sweep"))
        return self.default_out
