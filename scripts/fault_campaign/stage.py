"""Running one scenario many times from the same start, with a fault at a step of its writing."""

import functools
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from scripts.fault_campaign.children import Child, Ending, Tell
from scripts.fault_campaign.file_steps import watch_files
from scripts.fault_campaign.scenarios.base import Scenario, require_tidy

Fault = Callable[[int, str], None]
"""Runs in the child ahead of each step, and is given its number and what it does."""


class Step(NamedTuple):
    action: str
    seconds: float
    is_in_save: bool


@dataclass
class Run:
    """What a child told before it ended."""

    steps: list[Step] = field(default_factory=list)
    is_in_save: bool = False
    saves: int = 0
    progress: int = 0
    ending: Ending = field(default_factory=lambda: Ending(0, ""))


class Stage:
    """The folders of one scenario, and its `rehearsal`: a run with no fault, to list the steps."""

    def __init__(self, scenario: Scenario, root: Path) -> None:
        self.scenario, self._start, self.folder = scenario, root / "start", root / "work"
        self._temporary = root / "temporary"
        self._start.mkdir()
        with chdir(self._start):
            scenario.prepare()
        self._warm_up()
        self.reset()
        self.rehearsal = self.run()
        assert self.rehearsal.ending.code == 0, self.rehearsal.ending.output

    def reset(self, folder: Path | None = None) -> None:
        """Lay out the start anew, from now on in `folder` if one is given."""
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.rmtree(self._temporary, ignore_errors=True)
        self.folder = folder or self.folder
        shutil.copytree(self._start, self.folder)
        self._temporary.mkdir()

    def run(
        self, fault: Fault | None = None, on_step: Callable[[int, int], None] | None = None
    ) -> Run:
        """Do the work in a child, and return what the child told.

        Args:
            on_step: Runs in this process, and is given each step's number and the child's id.
        """
        child, run = Child(self.folder, functools.partial(self._act, fault)), Run()
        for name, *values in child.events():
            if name == "step":
                run.steps.append(Step(*values, run.is_in_save))
                if on_step:
                    on_step(len(run.steps) - 1, child.pid)
            elif name == "saving":
                (run.is_in_save,) = values
            else:
                run.saves, run.progress = run.saves + 1, values[0]
        run.ending = child.wait()
        return run

    def judge(self, run: Run, mend: Callable[[], None] = lambda: None) -> str | None:
        """Return what is wrong with the folder, or with going on from it after `mend`, or None."""

        def check(_: Tell) -> None:
            self.scenario.check(run.saves, is_finished=run.ending.code == 0)
            assert self.scenario.progress() >= run.progress, "a finished save was lost"
            mend()
            self.scenario.go_on()
            require_tidy()

        ending = Child(self.folder, check).wait()
        if ending.code:
            return ending.output or f"the check ended with {ending.code}"
        left = [path.name for path in self._temporary.rglob("*") if path.is_file()]
        return f"temporary files are left: {left}" if left else None

    def _warm_up(self) -> None:
        """Do the work once in this process, so that no child has to import or compile."""
        self.reset()
        output = io.StringIO()
        with chdir(self.folder), redirect_stdout(output), redirect_stderr(output):
            assert self.scenario.act() == 0, output.getvalue()
            self.scenario.remember()
            self.scenario.check(0, is_finished=True)

    def _act(self, fault: Fault | None, tell: Tell) -> int:
        tempfile.tempdir = os.environ["TMPDIR"] = str(self._temporary)
        numbers = iter(range(sys.maxsize))

        def on_step(action: str) -> None:
            tell("step", action, time.monotonic())
            if fault:
                fault(next(numbers), action)

        _announce_saves(self.scenario, tell)
        watch_files(on_step)
        return self.scenario.act()


@contextmanager
def staged(scenario: Scenario) -> Iterator[Stage]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A fork would wait for ever for the other threads.
    try:
        with tempfile.TemporaryDirectory(prefix="rbtool-faults-") as root:
            yield Stage(scenario, Path(root).resolve())
    finally:
        torch.set_num_threads(threads)


def _announce_saves(scenario: Scenario, tell: Tell) -> None:
    is_saving = False

    def announced(save: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            nonlocal is_saving
            if is_saving:
                return save(*arguments, **options)
            tell("saving", is_saving := True)
            try:
                result = save(*arguments, **options)
            finally:
                tell("saving", is_saving := False)
            tell("saved", scenario.progress())
            return result

        return wrapper

    for save in scenario.saves:
        *classes, name = save.__qualname__.split(".")
        owner = functools.reduce(getattr, classes, sys.modules[save.__module__])
        setattr(owner, name, announced(save))
