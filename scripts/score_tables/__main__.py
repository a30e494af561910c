"""Run the named suites, or all of them, and print their tables. Each run takes one thread."""

import argparse
import os
from pathlib import Path

import torch

from scripts.benchmarks.report import hardware, table
from scripts.score_tables import suites
from scripts.score_tables.judging import judging
from scripts.score_tables.ranking import ranking
from scripts.score_tables.runs import Runs
from scripts.score_tables.tasks import TASKS

SUITES = {
    one.__name__: one for one in (suites.online, suites.offline, suites.finetune, suites.hopper)
}
NAMES = [*SUITES, "judging", "ranking"]
HEADER = ["Run", "Updates", "Data's return", "Seeds 0, 1, 2", "Mean", "d3rlpy, seed 0"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/scores", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(NAMES)}; after ranking, any of its tasks: {', '.join(TASKS)}",
    )
    parser.add_argument(
        "--datasets",
        type=Path,
        default=os.environ.get("RBTOOL_DATASETS"),
        help="the folder that holds d3rlpy/, neorl2/ and dope/ (default: RBTOOL_DATASETS)",
    )
    parser.add_argument(
        "--runs",
        type=Path,
        default="runs/scores",
        help="where finished runs are kept and reused; empty it to measure again, or remove "
        "its verdicts/ for ranking to judge again",
    )
    parser.add_argument(
        "--seed",
        type=int,
        help="ranking's seed: develop on seeds below 100, and report on others (default 0)",
    )
    arguments = parser.parse_intermixed_args()
    tasks = [name for name in arguments.suites if name in TASKS]
    names = [name for name in arguments.suites or NAMES if name not in TASKS]
    for name in names:
        if name not in NAMES:
            parser.error(
                f"there is no suite or task '{name}'; choose from {', '.join([*NAMES, *TASKS])}"
            )
        if name in ("offline", "finetune", "judging", "ranking") and arguments.datasets is None:
            parser.error(f"the suite '{name}' needs --datasets")
    if "ranking" not in names and (tasks or arguments.seed is not None):
        parser.error("tasks and --seed are for the suite 'ranking'; name it too")

    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    runs, datasets = Runs(arguments.runs.absolute()), (arguments.datasets or Path()).absolute()
    print(hardware())
    if rows := [row for name in names if name in SUITES for row in SUITES[name](runs, datasets)]:
        print(f"\n{table(HEADER, rows)}")
    if "judging" in names:
        print(f"\n{judging(runs, datasets)}")
    if "ranking" in names:
        print(f"\n{ranking(runs, datasets, tasks or list(TASKS), arguments.seed or 0)}")


if __name__ == "__main__":
    main()
