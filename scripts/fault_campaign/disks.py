"""Write errors, a second writer, a full disk and a read-only one."""

import errno
import hashlib
import mmap
import os
import random
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from scripts.fault_campaign import mounts
from scripts.fault_campaign.children import Child, Ending
from scripts.fault_campaign.results import Trial
from scripts.fault_campaign.scenarios.base import Scenario
from scripts.fault_campaign.stage import Stage, staged

DEFAULT_COUNT = 10
_DISK_BYTES = 16 << 20


def run(scenarios: Sequence[Scenario], seed: int, count: int, every_step: bool) -> Iterator[Trial]:
    """Yield the trials of each scenario, with `count` write errors and `count` full disks."""
    for scenario in scenarios:
        chance = random.Random(f"{seed} {scenario.name}")
        with staged(scenario) as stage:
            steps = stage.rehearsal.steps
            drawn = min(1 if scenario.is_slow else count, len(steps))
            for step in (
                range(len(steps)) if every_step else chance.sample(range(len(steps)), drawn)
            ):
                yield write_error(stage, step, lasts=chance.random() < 0.3)
            writes = [n for n, one in enumerate(steps) if one.is_in_save and one.action == "fsync"]
            yield second_writer(stage, chance.choice(writes))
            if mounts.is_private():
                with mounts.small_disk(_DISK_BYTES) as disk:
                    yield read_only(stage, disk)
                    for number in range(drawn):
                        step = chance.randrange(len(steps)) if number else 0
                        yield full_disk(stage, disk, step, chance.choice([0, chance.randrange(16)]))


def write_error(stage: Stage, step: int, lasts: bool) -> Trial:
    """Fail one step. If the error lasts, every later step fails too, as does any tidying up."""

    def fail(number: int, _: str) -> None:
        if number == step or (lasts and number > step):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    stage.reset()
    run = stage.run(fail)
    problem = _unclear(run.ending, os.strerror(errno.EIO)) or stage.judge(run)
    kind = "Write error that lasts" if lasts else "Write error"
    return _trial(stage, kind, step, problem, stopped=bool(run.ending.code))


def full_disk(stage: Stage, disk: Path, step: int, pages_left: int) -> Trial:
    def fill(number: int, _: str) -> None:
        if number == step:
            mounts.fill(disk, pages_left * mmap.PAGESIZE)

    stage.reset(disk / "work")
    run, ballast = stage.run(fill), disk / "ballast"
    problem = _unclear(run.ending, os.strerror(errno.ENOSPC), "are free") or stage.judge(
        run, mend=lambda: ballast.unlink(missing_ok=True)
    )
    ballast.unlink(missing_ok=True)
    return _trial(stage, "Full disk", step, problem, stopped=bool(run.ending.code))


def read_only(stage: Stage, disk: Path) -> Trial:
    """Work on a read-only disk, and check the earlier save before the disk is writable again."""
    stage.reset(disk / "work")
    mounts.set_read_only(disk, True)
    run = stage.run()
    problem = _unrefused(run.ending, os.strerror(errno.EROFS)) or stage.judge(
        run, mend=lambda: mounts.set_read_only(disk, False)
    )
    mounts.set_read_only(disk, False)
    return Trial("Read-only disk", f"{stage.scenario.name}, read-only", False, problem)


def second_writer(stage: Stage, step: int) -> Trial:
    """Start the same work again while the first is stopped at a step. The first must finish."""
    problems = []

    def stop(number: int, _: str) -> None:
        if number == step:
            os.kill(os.getpid(), signal.SIGSTOP)

    def start_second(number: int, first: int) -> None:
        if number == step:
            os.waitpid(first, os.WUNTRACED)
            before = _contents(stage.folder)
            second = Child(stage.folder, lambda _: stage.scenario.act()).wait()
            problems.append(_unrefused(second, "Another writer", "already holds"))
            if _contents(stage.folder) != before:
                problems.append("the second writer changed a file")
            os.kill(first, signal.SIGCONT)

    stage.reset()
    run = stage.run(stop, start_second)
    problems.append(
        f"the first failed:\n{run.ending.output}" if run.ending.code else stage.judge(run)
    )
    return _trial(stage, "Second writer", step, next(filter(None, problems), None))


def _unclear(ending: Ending, *causes: str) -> str | None:
    """Return a problem unless the work succeeded, or ended with one line that names the cause."""
    last = ending.output.strip().rpartition("\n")[2]
    is_clear = last.startswith("Error: ") and any(cause in last for cause in causes)
    if "Traceback" not in ending.output and (not ending.code or (ending.code > 0 and is_clear)):
        return None
    return f"it ended with {ending.code} and no clear error:\n{ending.output}"


def _unrefused(ending: Ending, *causes: str) -> str | None:
    return _unclear(ending, *causes) if ending.code else "it was not refused"


def _contents(folder: Path) -> dict[Path, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def _trial(stage: Stage, kind: str, step: int, problem: str | None, stopped: bool = True) -> Trial:
    action, _, is_in_save = stage.rehearsal.steps[step]
    fault = f"{stage.scenario.name}, {kind.lower()} at step {step} ({action})"
    return Trial(kind, fault, is_in_save, problem, stopped)
