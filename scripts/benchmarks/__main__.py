"""Run the named suites, or all of them, and print their tables."""

import argparse

from scripts.benchmarks import (
    buffers,
    cluster,
    collectors,
    datasets,
    gpu,
    hindsight,
    judging,
    pixels,
    race,
    simulators,
    startup,
    sweeps,
    updates,
)
from scripts.benchmarks.report import hardware

# A suite takes the number of rounds and returns Markdown.
SUITES = {
    "buffers": buffers.run,
    "hindsight": hindsight.run,
    "pixels": pixels.run,
    "collectors": collectors.run,
    "simulators": simulators.run,
    "cluster": cluster.run,
    "updates": updates.run,
    "race": race.run,
    "sweeps": sweeps.run,
    "gpu": gpu.run,
    "judging": judging.run,
    "datasets": datasets.run,
    "startup": startup.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--rounds", type=int, default=5, help="runs of each contender (default 5)")
    arguments = parser.parse_args()
    for name in arguments.suites:
        if name not in SUITES:
            parser.error(f"there is no suite '{name}'; choose from {', '.join(SUITES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    print(f"{hardware()}. Medians of {arguments.rounds} alternating runs.")
    for name in arguments.suites or SUITES:
        print(f"\n## {name}\n\n{SUITES[name](arguments.rounds)}", flush=True)


if __name__ == "__main__":
    main()
