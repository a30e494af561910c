"""Fuzz the named targets, or all of them. Exits with 1 if any case ends in a fault."""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from scripts.fuzzing.cases import OUTCOMES, Result
from scripts.fuzzing.runner import run_cases
from scripts.fuzzing.targets import buffers, checkpoints, ensembles, policies, runs, schemas, tables

TARGETS = {
    "buffer": buffers,
    "ensemble": ensembles,
    "policy": policies,
    "checkpoint": checkpoints,
    "run": runs,
    "table": tables,
    "schema": schemas,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seed", type=int, default=0, help="picks the changes (default 0)")
    parser.add_argument("--count", type=int, default=500, help="cases a target (default 500)")
    parser.add_argument("--first", type=int, default=0, help="the first case's number (default 0)")
    parser.add_argument("--keep", type=Path, help="a folder for the files of the faulty cases")
    arguments = parser.parse_args()
    for name in arguments.targets:
        if name not in TARGETS:
            parser.error(f"there is no target '{name}'; choose from {', '.join(TARGETS)}")
    if arguments.count < 1:
        parser.error("--count must be at least 1")

    warnings.simplefilter("ignore")
    logging.disable()
    sys.modules["ray"] = None  # A changed config may ask for a cluster.
    numbers = range(arguments.first, arguments.first + arguments.count)
    results = {}
    with tempfile.TemporaryDirectory(prefix="rbtool-fuzz-") as scratch:
        for name in arguments.targets or TARGETS:
            keep = arguments.keep and arguments.keep / name
            results[name] = run_cases(TARGETS[name], Path(scratch), arguments.seed, numbers, keep)
            _print_faults(name, arguments.seed, results[name], in_full=len(numbers) == 1)
    print(f"| Target | Cases | {' | '.join(OUTCOMES)} |\n{'|---' * (len(OUTCOMES) + 2)}|")
    for name, own in results.items():
        counts = Counter(result.outcome for result in own)
        print(f"| {name} | {len(own)} | {' | '.join(str(counts[one]) for one in OUTCOMES)} |")
    return int(any(result.faults for own in results.values() for result in own))


def _print_faults(target: str, seed: int, results: list[Result], in_full: bool) -> None:
    """Print one case for each place in the code at which a fault shows."""
    counts = Counter(fault.place for result in results for fault in result.faults)
    for result in results:
        for fault in result.faults:
            if count := counts.pop(fault.place, 0):
                print(
                    f"{count} at {fault.place}, in {fault.use}: {fault.message:.200}\n"
                    f"  {result.change:.200}\n"
                    f"  scripts/fuzz {target} --seed {seed} --first {result.number} --count 1",
                    flush=True,
                )
                print(fault.trace * in_full, end="")


if __name__ == "__main__":
    sys.exit(main())
