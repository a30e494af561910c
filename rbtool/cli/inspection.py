"""Printing a dataset's summary, or one of its episodes.

This is apart from `inspect_buffer` because it imports NumPy, which `--help` should not wait for.
"""

import math
import sys
from typing import Any

import numpy as np

from rbtool.analysis.episodes import ROW, episode_steps
from rbtool.analysis.report import FIELD_COLUMNS, facts, field_rows
from rbtool.analysis.summary import Summary
from rbtool.cli.output import line_width, print_facts, print_json, print_table, print_wrapped
from rbtool.data.action_parts import labels_of
from rbtool.data.dataset import Dataset
from rbtool.data.spaces import leaf_spaces
from rbtool.data.statistics import as_numbers, histogram
from rbtool.data.steps import (
    ACTION,
    DONE,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    TIMESTAMP,
    Array,
    Key,
    dotted,
)
from rbtool.logs.categories import NO_LABEL, categories_of
from rbtool.wording import counted, number, printable

_BARS, _PLAIN_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"
_MOST_SHOWN = 8
_FLAGS = ("terminated", "truncated", "missing")


def print_summary(summary: Summary) -> None:
    print_facts(f"{summary.source} ({summary.format})", facts(summary))
    episodes = summary.episodes
    spreads = {"Returns": episodes.returns, "Lengths": episodes.lengths}
    histograms = [_histogram(label, one[episodes.finished]) for label, one in spreads.items()]
    if any(histograms):
        print()
        print_table(filter(None, histograms))
    if fields := field_rows(summary):
        print()
        print_table([FIELD_COLUMNS, *fields], right_from=3)
    print()
    for problem in summary.problems:
        rows = f" (Rows {', '.join(map(str, problem.rows))}.)" if len(problem.rows) > 1 else ""
        print_wrapped(f"{problem.severity.capitalize()}: {problem.message}{rows}")
    if all(problem.severity == "info" for problem in summary.problems):
        print("No problems found.")
    by_reason: dict[str, list[str]] = {}
    for check in summary.skipped_checks:
        name, _, reason = check.partition(": ")
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        print_wrapped(f"Not checked: {', '.join(names)}: {reason}.")


def print_episode(dataset: Dataset, episode: int, as_json: bool) -> None:
    steps = {key: as_numbers(rows) for key, rows in episode_steps(dataset, episode).items()}
    rows = steps.pop(ROW).tolist()
    if as_json:
        fields = {dotted(key): _strict_json(values.tolist()) for key, values in steps.items()}
        print_json({"episode": episode, "rows": rows, "fields": fields})
        return
    flags = {name: steps.pop(("next", name)) for name in _FLAGS if ("next", name) in steps}
    shown = {
        key: rows
        for key, rows in steps.items()
        if key != EPISODE_ID and not (flags and key == DONE)
    }
    ends = [" ".join(name for name in flags if flags[name][n].any()) for n in range(len(rows))]
    columns = [
        ["row", *map(str, rows)],
        *(
            [dotted(key), *(_cell(dataset, key, value) for value in values)]
            for key, values in shown.items()
        ),
        ["flags", *ends],
    ]
    narrow = [column for column in columns if not column[0].startswith("next.observation")]
    is_cut = _width(narrow) <= line_width() < _width(columns)
    print(printable(f"Episode {episode} of {dataset.path}: {counted(len(rows), 'step')}"))
    print_table(zip(*(narrow if is_cut else columns), strict=True))
    if is_cut:
        print_wrapped("next.observation is left out to fit the terminal. `| less -S` shows it.")


def _width(columns: list[list[str]]) -> int:
    return sum(2 + max(map(len, column)) for column in columns)


@np.errstate(all="ignore")
def _histogram(label: str, values: Array) -> list[str]:
    """Return a table's row that draws the values, or no cells if they do not vary."""
    values = values[np.isfinite(values)]
    if len(values) < 2 or values.min() == values.max():
        return []
    # Near the largest float, the width of the range would overflow.
    counts, _ = histogram(values / 4 if np.abs(values).max() > 1e300 else values, 40)
    can_draw = (sys.stdout.encoding or "").lower().startswith("utf")
    heights = np.ceil(8 * counts / counts.max()).astype(int)
    bars = "".join((_BARS if can_draw else _PLAIN_BARS)[height] for height in heights)
    return [label, number(values.min()), f"|{bars}|", number(values.max())]


def _cell(dataset: Dataset, key: Key, value: Any) -> str:
    """Format one step's value of a field, short enough for a table."""
    values, metadata = np.ravel(value).tolist(), dataset.metadata
    words = labels_of(metadata.action_labels, key[1:]) if key[:1] == ACTION else None
    if words and len(values) == 1:
        space = metadata.action_space
        leaf = None if space is None else leaf_spaces(space, ACTION).get(key)
        labels = dict(enumerate(words, getattr(leaf, "start", 0)))
        return str(labels.get(values[0], values[0]))
    if key == TIMESTAMP and len(values) == 1 and isinstance(values[0], float):
        is_date = 1e8 < values[0] < 1e10
        return f"{np.datetime64(round(values[0]), 's')}Z" if is_date else f"{values[0]:.10g}"
    if np.ndim(value) > 1 and len(values) > 4 * _MOST_SHOWN:
        return f"{list(np.shape(value))} {np.asarray(value).dtype}"
    for category in categories_of(metadata) if key in (OBSERVATION, NEXT_OBSERVATION) else ():
        if (position := int(category.positions(values[category.place]))) != NO_LABEL:
            values[category.place] = category.labels[position]
    parts = [f"{one:.4g}" if isinstance(one, float) else str(one)[:60] for one in values]
    return " ".join(parts if len(parts) <= _MOST_SHOWN else [*parts[:_MOST_SHOWN], "..."])


def _strict_json(value: Any) -> Any:
    """Replace what JSON cannot hold: NaN and infinity with null, and objects with their text."""
    if isinstance(value, list):
        return [_strict_json(one) for one in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else repr(value)
