"""A comparison's figures as tables: for the terminal, and as Markdown, LaTeX and CSV.

Everything here reads what `evaluate` returns. Names come from users' files, so each format escapes
them, and they stay text.
"""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from rbtool.wording import counted, printable

Json: TypeAlias = Mapping[str, Any]

MEASURES = {
    "return": "return",
    "normalized_return": "normalised return",
    "estimate": "estimated value",
}
_COLUMNS = ("statistic", "agent", "over", "task", "measure", "runs", "value", "low", "high")
# Each file starts with its mark, so that a later one knows that it may replace it.
MARKDOWN_MARK = "<!-- Written by rbtool evaluate, which replaces this file. -->\n"
LATEX_MARK = "% Written by rbtool evaluate, which replaces this file.\n"
CSV_MARK = ",".join(f'"{name}"' for name in _COLUMNS)

_LATEX_ESCAPES = str.maketrans(
    {
        **{char: f"\\{char}" for char in "#$%&_{}"},
        **{char: f"{{{char}}}" for char in "[]*"},  # A row's end would take these as its argument.
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


class Figures(str):
    """A cell that holds only numbers and their brackets, and so needs no escaping."""


class CaptionedTable(NamedTuple):
    name: str
    caption: str
    rows: Sequence[Sequence[str]]
    """The header, and then the body."""
    name_columns: int = 1
    """How many columns of names come before the numbers."""


def tables_of(report: Json) -> list[CaptionedTable]:
    """Return the scores, and the success rates and the improvements if there are any."""
    tables = [_scores(report)]
    if any("success_rate" in group for group in report["groups"]):
        tables.append(_success_rates(report))
    if report["improvements"]:
        tables.append(_improvements(report))
    return tables


def _scores(report: Json) -> CaptionedTable:
    tasks, runs = report["tasks"], report["runs"]
    measures = {task["measure"] for task in tasks}
    measure = MEASURES[tasks[0]["measure"] if len(measures) == 1 else "return"]
    columns = []
    for task in tasks:
        is_marked = len(measures) > 1 and task["measure"] == "normalized_return"
        cells = _cells_of(report, task, lambda group: group["iqm"])
        columns.append([task["name"] + " (normalised)" * is_marked, *cells])
    caption = [f"Interquartile mean of the {measure} over {_runs_each(report)}"]
    caption[0] += _with_intervals(report, "95% bootstrap intervals")
    if "return" in runs[0]:
        kinds = {run["checkpoint"] for run in runs}
        policy = next((f"its {one} policy's" for one in ("final", "best") if kinds == {one}), "its")
        episodes = counted(runs[0]["episodes"], "episode")
        caption.append(f"A run's score is {policy} mean over {episodes}.")
    else:
        caption.append("The values are judged from data, and no interval covers the judge's error.")
        if doubted := sum(run["estimate"]["verdict"] == "cannot tell" for run in runs):
            caption.append(f"Its verdict is 'cannot tell' for {counted(doubted, 'run')}.")

    overall = [agent["iqm"] for agent in report["agents"]]
    if len(tasks) > 1 and any(overall):
        name = "All tasks" if all(task["pooled"] for task in tasks) else "All normalised tasks"
        columns.append([name, *_formatted(overall)])
        caption.append(f"For {name.lower()}, runs are resampled within each task.")
    return CaptionedTable("scores", " ".join(caption), _agents_by_tasks(report, columns))


def _success_rates(report: Json) -> CaptionedTable:
    def percentages(group: Json) -> Json | None:
        if not (rate := group.get("success_rate")):
            return None
        keys = {"value": "mean", "low": "low", "high": "high"}
        return {name: rate[key] and 100 * rate[key] for name, key in keys.items()}

    told = {group["task"] for group in report["groups"] if "success_rate" in group}
    columns = [
        [task["name"], *_cells_of(report, task, percentages, decimals=1)]
        for task in report["tasks"]
        if task["name"] in told
    ]
    caption = f"Mean success rate in percent over {_runs_each(report)}"
    caption += _with_intervals(report, "95% intervals by Student's t")
    return CaptionedTable("success", caption, _agents_by_tasks(report, columns))


def _improvements(report: Json) -> CaptionedTable:
    pairs, has_tasks = report["improvements"], len(report["tasks"]) > 1
    rows = [["Agent", "Beats", *["Tasks"] * has_tasks, "Probability"]]
    for pair, cell in zip(pairs, _formatted(pairs, decimals=2), strict=True):
        rows.append([pair["agent"], pair["over"], *[str(len(pair["tasks"]))] * has_tasks, cell])
    caption = "Probability that a run of one agent beats a run of another"
    caption += ", on a random task that both have" * has_tasks
    caption += _with_intervals(report, "95% bootstrap intervals")
    return CaptionedTable("improvements", caption, rows, name_columns=2)


def _runs_each(report: Json) -> str:
    counts = {group["n"] for group in report["groups"]}
    return counted(counts.pop(), "run") if len(counts) == 1 else "n runs"


def _with_intervals(report: Json, kind: str) -> str:
    """Return the end of a caption's first sentence. Single runs have no intervals."""
    return f", with {kind}." if any(group["n"] > 1 for group in report["groups"]) else "."


def _cells_of(
    report: Json, task: Json, figures_of: Callable[[Json], Json | None], decimals: int | None = None
) -> list[str]:
    """Return each agent's cell for a task, with its number of runs unless all have as many."""
    by_agent = {one["agent"]: one for one in report["groups"] if one["task"] == task["name"]}
    groups = [by_agent.get(agent["name"]) for agent in report["agents"]]
    cells = _formatted([figures_of(group) if group else None for group in groups], decimals)
    if len({group["n"] for group in report["groups"]}) == 1:
        return cells
    return [
        Figures(f"{cell} (n={group['n']})") if group else cell
        for cell, group in zip(cells, groups, strict=True)
    ]


def _formatted(column: Sequence[Json | None], decimals: int | None = None) -> list[str]:
    """Format values and their intervals alike, by default to about three digits of the largest."""
    if decimals is None:
        largest = max((abs(one["value"]) for one in column if one), default=0) or 1
        decimals = 0 if largest >= 1000 else max(1, 2 - math.floor(math.log10(largest)))

    def cell(one: Json | None) -> str:
        if one is None:
            return "-"
        text = f"{one['value']:z.{decimals}f}"
        if one["low"] is not None:
            text += f" [{one['low']:z.{decimals}f}, {one['high']:z.{decimals}f}]"
        return Figures(text)

    return [cell(one) for one in column]


def _agents_by_tasks(report: Json, columns: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    """Lay out each task's name and cells, so that the longer side of the table goes down."""
    agents = [agent["name"] for agent in report["agents"]]
    if len(columns) > len(agents):
        return [["Task", *agents], *columns]
    return list(zip(["Agent", *agents], *columns, strict=True))


# The formats


def as_markdown(report: Json) -> str:
    lines = [MARKDOWN_MARK]
    for table in tables_of(report):
        header, *body = ([_markdown_text(cell) for cell in row] for row in table.rows)
        rule = ["---" if column < table.name_columns else "--:" for column in range(len(header))]
        lines += [
            table.caption,
            "",
            *(f"| {' | '.join(row)} |" for row in (header, rule, *body)),
            "",
        ]
    return "\n".join(lines)


def _markdown_text(cell: str) -> str:
    if isinstance(cell, Figures):
        return cell
    # The colon, the at sign and the dot after www are what turns an address into a link.
    return re.sub(r"[\\`*_\[\]<>|&~$#:@]|(?<=www)\.", r"\\\g<0>", printable(cell), flags=re.I)


def as_latex(report: Json) -> str:
    lines = [LATEX_MARK + r"% The tables need \usepackage{booktabs, graphicx}."]
    for table in tables_of(report):
        header, *body = (f"    {' & '.join(map(_latex_text, row))} \\\\" for row in table.rows)
        alignment = ("l" * table.name_columns).ljust(len(table.rows[0]), "r")
        lines += [
            "",
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{_latex_text(table.caption)}}}",
            rf"  \label{{tab:{table.name}}}",
            r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"  \begin{{tabular}}{{{alignment}}}",
            r"    \toprule",
            header,
            r"    \midrule",
            *body,
            r"    \bottomrule",
            r"  \end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join([*lines, ""])


def _latex_text(cell: str) -> str:
    if isinstance(cell, Figures):
        value, _, rest = cell.replace("-", "$-$").partition(" ")
        return rf"{value} {{\scriptsize {rest}}}" if rest else value
    escaped = printable(cell).translate(_LATEX_ESCAPES)
    return re.sub(r"-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.


def as_csv(report: Json) -> str:
    """Return one row for each figure, with all its digits."""
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, extrasaction="ignore", quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for row in _csv_rows(report):
        writer.writerow({key: _spreadsheet_cell(cell) for key, cell in row.items()})
    return text.getvalue()


def _csv_rows(report: Json) -> Iterator[Json]:
    measures = {task["name"]: task["measure"] for task in report["tasks"]}
    for group in report["groups"]:
        names = {"agent": group["agent"], "task": group["task"], "runs": group["n"]}
        yield {"statistic": "iqm", "measure": measures[group["task"]], **names, **group["iqm"]}
        for measure, mean in _means_of(group):
            yield {**mean, "statistic": "mean", "measure": measure, **names, "value": mean["mean"]}
    pooled = [task["measure"] for task in report["tasks"] if task["pooled"]]
    for agent in report["agents"]:
        if agent["iqm"] and len(pooled) > 1:
            names = {"agent": agent["name"], "measure": pooled[0]}
            yield {"statistic": "overall_iqm", **names, **agent["iqm"]}
    for pair in report["improvements"]:
        yield {"statistic": "probability_of_improvement", **pair}


def _means_of(group: Json) -> Iterable[tuple[str, Json]]:
    means = {
        "normalized_return": group.get("normalized"),
        "estimate": group.get("estimate"),
        "success_rate": group.get("success_rate"),
    }
    return [(group["measure"], group), *((name, mean) for name, mean in means.items() if mean)]


def _spreadsheet_cell(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
