"""The suite `plants`: from a plant's files to an ONNX policy on the command line, and its truth."""

import hashlib
import json
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rbtool.training.run import Run
from scripts.benchmarks.measure import output_of
from scripts.benchmarks.report import table
from scripts.score_tables.plants import CASES
from scripts.score_tables.plants.case import Case
from scripts.score_tables.runs import Runs

BUDGET = "10min"
FIGURES_HEADER = ["Score", "Gain", "Noise", "Share", "Breaks", "History"]
HEADER = ["System", "Seed", "Log", "Reference", "Log's breaks", *FIGURES_HEADER]
HEADER += ["Kept", "Verdict", "Contradicts", "Seconds"]
CANDIDATES_HEADER = ["System", "Seed", "Candidate", *FIGURES_HEADER, "Bound", "Outcome"]


def plants(
    runs: Runs, names: Sequence[str], seeds: Sequence[int], keys: Sequence[str], cores: int
) -> str:
    """Return a table of the exported policies, and one with the true score of every candidate.

    Args:
        keys: More overrides for `train`, which also keep their results apart.
    """
    rows, candidates = [], []
    for name in names:
        for seed in seeds:
            trial = partial(_trial, runs, name, seed, keys, cores)
            result = json.loads(runs.kept(shlex.join(["plants", name, str(seed), *keys]), trial))
            rows.append([name, str(seed), *_trial_cells(result)])
            candidates += [
                [name, str(seed), f"({whose})", *cells(one), "", ""]
                for whose, one in result["known"].items()
            ]
            candidates += [
                [name, str(seed), *_candidate_cells(one, result["truths"].get(one["name"]))]
                for one in result["candidates"]
            ]
    return f"{table(HEADER, rows)}\n\n{table(CANDIDATES_HEADER, candidates)}"


def _trial(runs: Runs, name: str, seed: int, keys: Sequence[str], cores: int) -> str:
    suffix = "-" + hashlib.sha256(shlex.join(keys).encode()).hexdigest()[:6] if keys else ""
    case, folder = CASES[name](seed), runs.folder / "plants" / f"{name}-{seed}{suffix}"
    (data, schema), run, file = case.write(folder), Run(folder / "run"), folder / "policy.onnx"
    rbtool = ["env", f"OMP_NUM_THREADS={cores}", sys.executable, "-m", "rbtool"]
    options = ["agent=auto", f"seed={seed}", f"train.budget={BUDGET}", "overwrite=true", *keys]
    paths = ["--data", data, "--schema", schema, "--out", run.path]

    start = time.perf_counter()
    (folder / "train.txt").write_text(output_of([*rbtool, "train", *options, *paths]))
    seconds = time.perf_counter() - start
    output_of([*rbtool, "export", run.path, file, "--overwrite"])

    scored = {"export": case.score(file), "truths": score_candidates(case, run.path)}
    selection = json.loads(run.selection_file.read_text())
    return json.dumps(selection | scored | {"known": known_figures(case), "seconds": seconds})


def known_figures(case: Case) -> dict[str, dict[str, Any]]:
    """Return the figures of the controllers that rbtool did not train."""
    outcomes = {"log": case.logged, "reference": case.reference, **case.baselines()}
    return {name: case.figures(outcome) for name, outcome in outcomes.items()}


def score_candidates(case: Case, path: Path) -> dict[str, dict[str, Any]]:
    """Return the figures of each candidate that has a policy, if this is a run of `agent=auto`."""
    run = Run(path)
    if not run.selection_file.exists():
        return {}
    names = [one["name"] for one in json.loads(run.selection_file.read_text())["candidates"]]
    own_runs = {name: run.candidate(name) for name in names}
    return {name: case.score(own.policy()) for name, own in own_runs.items() if own.has_policy()}


def contradicts(verdict: str, judged: Mapping[str, Any], log: Mapping[str, Any]) -> bool:
    """Return whether a verdict is wrong. The noise of the truth does not excuse it."""
    is_better = judged["gain"] > 0 and (judged["breaks"] or 0) <= (log["breaks"] or 0)
    return verdict == ("worse" if is_better else "better")


def cells(figures: Mapping[str, Any]) -> list[str]:
    return [
        f"{figures['score']:.4g}",
        f"{figures['gain']:+.3g}",
        f"{figures['noise']:.2g}",
        f"{figures['share']:.0%}",
        _breaks(figures),
        str(figures.get("history") or ""),
    ]


def _breaks(figures: Mapping[str, Any]) -> str:
    return "" if figures["breaks"] is None else f"{figures['breaks']:.2%}"


def _trial_cells(result: Mapping[str, Any]) -> list[str]:
    known, verdict, winner, judged = (
        result[k] for k in ("known", "verdict", "winner", "verdict_of")
    )
    is_of_winner = judged in (None, winner)
    truth = result["export"] if is_of_winner else result["truths"][judged]
    return [
        *(f"{known[whose]['score']:.4g}" for whose in ("log", "reference")),
        _breaks(known["log"]),
        *cells(result["export"]),
        winner,
        verdict if is_of_winner else f"{verdict} of {judged}",
        "yes" if contradicts(verdict, truth, known["log"]) else "no",
        f"{result['seconds']:,.0f}",
    ]


def _candidate_cells(candidate: Mapping[str, Any], truth: Mapping[str, Any] | None) -> list[str]:
    return [
        candidate["name"],
        *(cells(truth) if truth else [""] * len(FIGURES_HEADER)),
        "" if candidate["bound"] is None else f"{candidate['bound']:.4g}",
        ": ".join(filter(None, (candidate["status"], candidate["reason"]))),
    ]
