"""Running contenders in turn, each in a fresh process."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from scripts.benchmarks.peers import ROOT, python_for

Measurement = Callable[[], Any]
"""Gives one figure, or a dict of several."""


def contender(library: str, module: str, *arguments: str) -> Measurement:
    """Measures with a module of contenders/, whose last line of output is its figures as JSON."""
    command = [python_for(library), "-m", f"scripts.benchmarks.contenders.{module}", *arguments]
    return lambda: json.loads(output_of(command).splitlines()[-1])


def wall_time(command: Sequence[str | Path]) -> Measurement:
    """Measures the seconds that a command takes from start to exit."""

    def measure() -> float:
        start = time.perf_counter()
        output_of(command)
        return time.perf_counter() - start

    return measure


def medians(measurements: Mapping[str, Measurement], rounds: int) -> dict[str, float]:
    """Each round runs every contender once, so that a slow spell of the machine hits them all."""
    figures: dict[str, list[float]] = {}
    for number in range(1, rounds + 1):
        for name, measure in measurements.items():
            result = measure()
            for part, figure in result.items() if isinstance(result, dict) else [("", result)]:
                label = f"{name} {part}".strip()
                figures.setdefault(label, []).append(figure)
                print(f"[{number}/{rounds}] {label}: {figure:.4g}", file=sys.stderr)
    return {name: statistics.median(values) for name, values in figures.items()}


def output_of(command: Sequence[str | Path]) -> str:
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    return result.stdout
