"""Put faults in rbtool's way, and check that nothing is lost. Exits with 1 if anything is."""

import argparse
import itertools
import sys

from scripts.fault_campaign import mounts

SUITES = ("kills", "disks", "soak")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, help="by default all")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument(
        "--count",
        type=int,
        metavar="N",
        help="kills (200); write errors and full disks for each scenario (10); frames (10000000)",
    )
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", help="these scenarios or families, or shm"
    )
    parser.add_argument("--every-step", action="store_true", help="a write error at each step")
    arguments = parser.parse_args()
    least = 100_000 if arguments.suite == "soak" else 1
    if arguments.count is not None and (arguments.suite is None or arguments.count < least):
        parser.error(f"--count needs a suite, and must be at least {least}")
    suites = [arguments.suite] if arguments.suite else SUITES
    if "disks" in suites:
        mounts.restart_privately()

    # Only now, since importing torch takes seconds.
    from scripts.benchmarks.report import hardware
    from scripts.fault_campaign import disks, kills, shared_memory, soak
    from scripts.fault_campaign.results import report
    from scripts.fault_campaign.scenarios import SCENARIOS

    known = {*SCENARIOS, *(scenario.family for scenario in SCENARIOS.values()), "shm"}
    only = set(arguments.only or known)
    if unknown := only - known:
        parser.error(f"there is no '{min(unknown)}'; choose from {', '.join(sorted(known))}")
    scenarios = [one for one in SCENARIOS.values() if only & {one.name, one.family}]
    seed, count, passed = arguments.seed, arguments.count, True

    print(f"{hardware()}. Seed {seed}.")
    for suite in suites:
        print(f"\n## {suite}\n", flush=True)
        if suite == "kills":
            passed &= report(kills.run(scenarios, seed, count or kills.DEFAULT_COUNT))
        elif suite == "disks":
            trials = disks.run(scenarios, seed, count or disks.DEFAULT_COUNT, arguments.every_step)
            if not mounts.is_private():
                print("Full and read-only disks are left out: `unshare -m` is not allowed here.\n")
                passed = False
            elif "shm" in only:
                trials = itertools.chain(trials, shared_memory.run())
            passed &= report(trials)
        else:
            passed &= soak.run(seed, count or soak.DEFAULT_COUNT)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
