"""Judge policies on simulated logs, and print how the verdicts compare with the truth."""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from scripts.benchmarks.report import hardware
from scripts.proving_ground.auto import auto_table, run_auto_trial
from scripts.proving_ground.families import FAMILIES, draw
from scripts.proving_ground.scoring import score_table
from scripts.proving_ground.system import Recording
from scripts.proving_ground.trial import run_trial


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/prove", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument(
        "--seeds",
        type=int,
        nargs="+",
        default=[0],
        help="develop on seeds below 100, and report on others (default 0)",
    )
    parser.add_argument(
        "--runs",
        type=Path,
        default="runs/proving-ground",
        help="where logs, policies and results are kept and reused; empty it to measure again",
    )
    parser.add_argument(
        "--auto",
        nargs="*",
        metavar="KEY=VALUE",
        help="run agent=auto on each log instead, with any overrides, and find its true value",
    )
    arguments = parser.parse_args()
    for name in arguments.families:
        if name not in FAMILIES:
            parser.error(f"there is no family '{name}'; choose from {', '.join(FAMILIES)}")

    is_auto = arguments.auto is not None
    run = partial(run_auto_trial, keys=arguments.auto) if is_auto else run_trial
    runs = arguments.runs / " ".join(["auto", *arguments.auto]) if is_auto else arguments.runs
    trials = {
        family: [_kept_trial(run, family, seed, runs) for seed in arguments.seeds]
        for family in arguments.families or FAMILIES
    }
    scores = auto_table(trials, arguments.seeds) if is_auto else score_table(trials)
    print(f"{hardware()}\n\n{scores}")


def _kept_trial(
    run: Callable[[Recording, Path], dict[str, Any]], family: str, seed: int, runs: Path
) -> dict[str, Any]:
    result = runs / f"{family}-{seed}" / "result.json"
    if not result.exists():
        print(f"{family}, seed {seed}", file=sys.stderr)
        result.write_text(json.dumps(run(draw(family, seed), result.parent), indent=1))
    return json.loads(result.read_text())


if __name__ == "__main__":
    main()
