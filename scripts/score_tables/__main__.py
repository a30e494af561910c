"""Run the named suites, or all of them, and print their tables. Each run takes one thread."""

import argparse
import os
from pathlib import Path

from scripts.benchmarks.report import hardware, table
from scripts.score_tables import suites
from scripts.score_tables.judging import judging
from scripts.score_tables.runs import Runs

SUITES = {
    one.__name__: one for one in (suites.online, suites.offline, suites.finetune, suites.hopper)
}
NAMES = [*SUITES, "judging"]
HEADER = ["Run", "Updates", "Data's return", "Seeds 0, 1, 2", "Mean", "d3rlpy, seed 0"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/scores", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(NAMES))
    parser.add_argument(
        "--datasets",
        type=Path,
        default=os.environ.get("RBTOOL_DATASETS"),
        help="the folder that holds d3rlpy/ (default: RBTOOL_DATASETS)",
    )
    parser.add_argument(
        "--runs",
        type=Path,
        default="runs/scores",
        help="where finished runs are kept and reused; empty it to measure again",
    )
    arguments = parser.parse_args()
    names = arguments.suites or NAMES
    for name in names:
        if name not in NAMES:
            parser.error(f"there is no suite '{name}'; choose from {', '.join(NAMES)}")
        if name in ("offline", "finetune", "judging") and arguments.datasets is None:
            parser.error(f"the suite '{name}' needs --datasets")

    os.environ["OMP_NUM_THREADS"] = "1"
    runs, datasets = Runs(arguments.runs.absolute()), (arguments.datasets or Path()).absolute()
    print(hardware())
    if rows := [row for name in names if name in SUITES for row in SUITES[name](runs, datasets)]:
        print(f"\n{table(HEADER, rows)}")
    if "judging" in names:
        print(f"\n{judging(runs, datasets)}")


if __name__ == "__main__":
    main()
