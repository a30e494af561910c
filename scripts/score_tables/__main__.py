"""Run the named suites, or all of them, and print their tables. Each run takes one thread,
except in the suites `auto` and `plants`, where it takes two cores.
"""

import argparse
import os
from pathlib import Path

import torch

from scripts.benchmarks.report import hardware, table
from scripts.score_tables import auto, suites
from scripts.score_tables.defaults import AGENTS, defaults
from scripts.score_tables.judging import judging
from scripts.score_tables.plants import CASES
from scripts.score_tables.plants.suite import plants
from scripts.score_tables.ranking import ranking
from scripts.score_tables.runs import Runs
from scripts.score_tables.tasks import TASKS

SUITES = {one.__name__: one for one in (suites.online, suites.finetune, suites.hopper)}
NAMES = [*SUITES, "offline", "defaults", "judging", "ranking", "auto", "plants"]
TASKS_OF = {"ranking": TASKS, "auto": auto.TASKS, "plants": CASES}
EVERY_AGENT = [*AGENTS, "sac"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/scores", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(NAMES)}; after ranking, any of its tasks: {', '.join(TASKS)}; "
        f"after auto, any of {', '.join(auto.TASKS)}; after plants, any of {', '.join(CASES)}",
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
    parser.add_argument(
        "--seeds", type=int, nargs="+", help="the seeds of auto and plants (default 0 1 2)"
    )
    parser.add_argument(
        "--agents", nargs="+", choices=EVERY_AGENT, help="the only agents of offline and defaults"
    )
    parser.add_argument("--cores", type=int, help="the cores for each of their runs (default 2)")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an override for their runs, whose results are then kept apart; repeatable",
    )
    arguments = parser.parse_intermixed_args()
    tasks = [name for name in arguments.suites if name in auto.TASKS or name in CASES]
    names = [name for name in arguments.suites or NAMES if name not in tasks]
    known = ", ".join([*NAMES, *auto.TASKS, *CASES])
    for name in names:
        if name not in NAMES:
            parser.error(f"there is no suite or task '{name}'; choose from {known}")
        if name not in ("online", "hopper", "auto", "plants") and arguments.datasets is None:
            parser.error(f"the suite '{name}' needs --datasets")
    for task in tasks:
        owners = [name for name in names if name in TASKS_OF]
        if not owners or not all(task in TASKS_OF[name] for name in owners):
            fitting = " or ".join(name for name, own in TASKS_OF.items() if task in own)
            parser.error(f"the task '{task}' is for the suite {fitting}; name that, and no other")
    if "auto" in names and arguments.datasets is None and set(tasks or TASKS) & set(TASKS):
        parser.error("the public tasks of the suite 'auto' need --datasets")
    if "ranking" not in names and arguments.seed is not None:
        parser.error("--seed is for the suite 'ranking'; name it too")
    if not {"auto", "plants"} & set(names) and (
        arguments.seeds or arguments.set or arguments.cores
    ):
        parser.error("--seeds, --set and --cores are for the suites 'auto' and 'plants'; name one")
    if not {"offline", "defaults"} & set(names) and arguments.agents:
        parser.error("--agents is for the suites 'offline' and 'defaults'; name one")

    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    runs, datasets = Runs(arguments.runs.absolute()), (arguments.datasets or Path()).absolute()
    print(hardware())
    if rows := [row for name in names if name in SUITES for row in SUITES[name](runs, datasets)]:
        print(f"\n{table(suites.HEADER, rows)}")
    agents = arguments.agents or EVERY_AGENT
    if "offline" in names:
        print(f"\n{suites.offline(runs, datasets, agents)}")
    if "defaults" in names:
        print(f"\n{defaults(runs, datasets, agents)}")
    if "judging" in names:
        print(f"\n{judging(runs, datasets)}")
    if "ranking" in names:
        print(f"\n{ranking(runs, datasets, tasks or list(TASKS), arguments.seed or 0)}")
    options = arguments.seeds or suites.SEEDS, arguments.set, arguments.cores or 2
    if "auto" in names:
        print(f"\n{auto.auto(runs, datasets, tasks or list(auto.TASKS), *options)}")
    if "plants" in names:
        print(f"\n{plants(runs, tasks or list(CASES), *options)}")


if __name__ == "__main__":
    main()
