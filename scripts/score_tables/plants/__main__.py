"""Write a system's log and schema to a folder, or score runs and ONNX files on the true system."""

import argparse
from pathlib import Path

from scripts.benchmarks.report import table
from scripts.score_tables.plants import CASES
from scripts.score_tables.plants.suite import FIGURES_HEADER, cells, known_figures, score_candidates


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("job", choices=["write", "score"])
    parser.add_argument("system", choices=CASES)
    parser.add_argument("paths", type=Path, nargs="+", metavar="PATH")
    parser.add_argument("--seed", type=int, default=0, help="that of the system and its log")
    arguments = parser.parse_args()
    case = CASES[arguments.system](arguments.seed)
    if arguments.job == "write":
        for folder in arguments.paths:
            print("data={} schema={}".format(*case.write(folder)))
        return
    scored = known_figures(case)
    for path in arguments.paths:
        scored[str(path)] = case.score(path)
        scored |= {f"{path}: {name}": one for name, one in score_candidates(case, path).items()}
    print(table(["Policy", *FIGURES_HEADER], [[name, *cells(one)] for name, one in scored.items()]))


if __name__ == "__main__":
    main()
