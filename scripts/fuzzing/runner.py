"""Running cases in a forked child, under caps on memory and time."""

import faulthandler
import multiprocessing
import os
import resource
import shutil
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Protocol

from scripts.fuzzing.cases import Case, Fault, Result

MEMORY_BYTES = 1 << 30
"""How much memory a case may take beyond what the warmed process holds."""
CPU_SECONDS = 10
WALL_SECONDS = 120
"""The limit for a case that waits. It is long, so that a busy machine causes no fault."""


class Target(Protocol):
    def samples(self, folder: Path) -> list[Path]:
        """Write sound samples, each to a folder under this one."""

    def change(self, case: Case) -> None: ...

    def use(self, case: Case) -> None: ...


def run_cases(
    target: Target, scratch: Path, seed: int, numbers: range, keep: Path | None = None
) -> list[Result]:
    """Run the cases in a child, and start a new child whenever a case ends one.

    A case depends only on the seed and on its number.
    """
    samples = target.samples(scratch / "samples")

    def copy(number: int) -> Case:
        shutil.rmtree(scratch / "case", ignore_errors=True)
        sample = samples[number % len(samples)]
        folder = shutil.copytree(sample, scratch / "case" / sample.name)
        return Case(sample, folder, Random(f"{seed}-{number}"), Result(number))

    # This also does every lazy import once, for all the children.
    for case in map(copy, range(len(samples))):
        target.use(case)
        if complaints := [*case.result.refusals, *(fault.trace for fault in case.result.faults)]:
            raise RuntimeError(f"The unchanged {case.sample.name} fails: {complaints[0]}")

    results: dict[int, Result] = {}
    while left := numbers[len(results) :]:
        results |= _run_child(target, copy, left)
    for number, result in results.items():
        if keep and result.faults:
            target.change(case := copy(number))
            shutil.copytree(case.folder, keep / str(number), symlinks=True, dirs_exist_ok=True)
    return list(results.values())


def _run_child(target: Target, copy: Callable[[int], Case], numbers: range) -> dict[int, Result]:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(target, copy, numbers, writer), daemon=True)
    child.start()
    writer.close()
    results = {}
    with reader:
        while True:
            try:
                result = reader.recv()
            except EOFError:
                break
            results[result.number] = result
    child.join()
    if child.exitcode is None or child.exitcode > 0:
        raise RuntimeError(f"The fuzzer itself failed in case {max(results, default=None)}.")
    if child.exitcode:
        last, cause = results[max(results)], signal.Signals(-child.exitcode).name
        is_slow = -child.exitcode in (signal.SIGPROF, signal.SIGALRM)
        message = "It ran out of time." if is_slow else "The process died."
        last.faults.append(Fault("any use", f"{cause} in case {last.number}", message))
    return results


def _serve(target: Target, copy: Callable[[int], Case], numbers: range, out: Connection) -> None:
    status = Path("/proc/self/status").read_text()
    cap = int(status.partition("VmData:")[2].split()[0]) * 1024 + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    faulthandler.enable(all_threads=False)
    for alarm in (signal.SIGPROF, signal.SIGALRM):
        # The default action also ends a loop in compiled code, which no handler would.
        signal.signal(alarm, signal.SIG_DFL)
        faulthandler.register(alarm, all_threads=False, chain=True)
    for case in map(copy, numbers):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(WALL_SECONDS)
        os.chdir(case.folder)  # A changed relative path then stays in the scratch folder.
        case.announce = out.send
        out.send(case.result)
        target.change(case)
        target.use(case)
        out.send(case.result)
