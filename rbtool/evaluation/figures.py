"""A paper's figures: the folder that `evaluate --figures` writes, and its learning curves.

This imports Matplotlib, so import it only when the figures are asked for.
"""

import io
import logging
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from rbtool.analysis.drawing import page_style
from rbtool.data.files import require_apart, require_replaceable, write_output
from rbtool.data.steps import Array
from rbtool.evaluation import tables
from rbtool.evaluation.comparison import ComparedTask, Comparison, Group, ScoredRun
from rbtool.evaluation.statistics import interquartile_band
from rbtool.wording import listed, printable

logger = logging.getLogger(__name__)

_TABLES = {
    "tables.csv": (tables.as_csv, tables.CSV_MARK),
    "tables.md": (tables.as_markdown, tables.MARKDOWN_MARK),
    "tables.tex": (tables.as_latex, tables.LATEX_MARK),
}
_PICTURE_MARK = "rbtool evaluate --figures"
_PICTURES: dict[str, dict[str, str | None]] = {
    "curves.pdf": {"Creator": _PICTURE_MARK, "CreationDate": None},
    "curves.png": {"Software": _PICTURE_MARK},
}
"""Each picture's metadata."""

_STYLE: Any = {
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts, which are the default.
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart. The dashes are for print.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_COLUMN_INCHES, _PAGE_INCHES, _PANEL_HEIGHT = 3.3, 6.75, 2.0
_LETTERS_PER_INCH = 13
_PANELS_ACROSS = 3
_MOST_POINTS = 500


class LearningCurve(NamedTuple):
    """An agent's interquartile mean in the course of training. One run has no interval."""

    steps: Array
    value: Array
    low: Array | None
    high: Array | None


class Panel(NamedTuple):
    task: ComparedTask
    axis: str
    """The column of the runs' metrics that goes across: step or frames."""
    curves: dict[str, LearningCurve]
    """The curve of each agent that has one."""


def require_figures_folder(folder: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuse a folder in which the figures cannot be written, or would harm another file."""
    for name in (*_TABLES, *_PICTURES):
        require_apart(folder / name, inputs)
        require_replaceable(folder / name, _is_own, "a figure")


def _is_own(file: Path) -> bool:
    content = file.read_bytes()
    if file.name in _PICTURES:
        return _PICTURE_MARK.encode() in content
    return content.startswith(_TABLES[file.name][1].encode())


def write_figures(folder: Path, comparison: Comparison, report: Mapping[str, Any]) -> None:
    """Write the tables, and the learning curves if the runs have any."""
    contents = {name: as_text(report).encode() for name, (as_text, _) in _TABLES.items()}
    if panels := learning_curves(comparison):
        with page_style(), rc_context(_STYLE):
            figure = draw_panels(panels, list(comparison.agents))
            contents |= {name: _rendered(figure, name) for name in _PICTURES}
    require_figures_folder(folder)  # A file may have taken a name while the runs were scored.
    for name, content in contents.items():
        write_output(folder / name, content)
    for name in _PICTURES.keys() - contents.keys():
        (folder / name).unlink(missing_ok=True)  # It shows other runs than the new tables do.


# The curves


def learning_curves(comparison: Comparison) -> list[Panel]:
    """Return a panel for each task on which some runs were evaluated as they trained."""
    panels = []
    for task in comparison.tasks:
        groups = [group for group in comparison.groups if group.task is task]
        rows = [row for group in groups for run in group.runs for row in _evaluations(run)]
        axis = "frames" if all(row.get("frames") for row in rows) else "step"
        curves = {one.agent: curve for one in groups if (curve := _curve_of(one, axis))}
        if curves:
            panels.append(Panel(task, axis, curves))

    runs = [run for group in comparison.groups for run in group.runs]
    if lacking := [run.report["run"] for run in runs if not _evaluations(run)]:
        who = listed(lacking) if len(lacking) < len(runs) else "any run"
        logger.warning(
            f"There is no learning curve of {who}. One needs evaluations during training, as "
            "train.eval_every asks for, in the environment that scores the run now."
        )
    return panels


def _evaluations(run: ScoredRun) -> list[Mapping[str, str]]:
    return [row for row in run.metrics if math.isfinite(float(row.get("eval_return") or "nan"))]


def _curve_of(group: Group, axis: str) -> LearningCurve | None:
    """Interpolate each run between its evaluations, over the stretch that all the runs cover."""
    # Of several evaluations after the same number of frames, the last one counts.
    runs = [
        {float(row[axis]): float(row["eval_return"]) for row in rows}
        for rows in map(_evaluations, group.runs)
        if rows
    ]
    if not runs:
        return None
    first, last = max(map(min, runs)), min(map(max, runs))
    if first > last:
        logger.warning(
            f"There is no learning curve of {group.agent} on {group.task.name}, since the "
            "evaluations of its runs do not overlap. Train them with the same train.eval_every."
        )
        return None
    steps = np.unique([step for run in runs for step in run if first <= step <= last])
    if len(steps) > _MOST_POINTS:
        steps = np.linspace(first, last, _MOST_POINTS)
    returns = np.array([np.interp(steps, list(run), list(run.values())) for run in runs])
    return LearningCurve(steps, *interquartile_band(group.task.scaled(returns)))


# The picture


def draw_panels(panels: Sequence[Panel], agents: Sequence[str]) -> Figure:
    """Draw one panel as wide as a paper's column, or several as wide as its page."""
    across = 2 if len(panels) == 4 else min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    width = _COLUMN_INCHES if across == 1 else _PAGE_INCHES
    drawn = [agent for agent in agents if any(agent in panel.curves for panel in panels)]
    styles = {
        agent: {"color": _COLOURS[n % len(_COLOURS)], "linestyle": _DASHES[n % len(_DASHES)]}
        for n, agent in enumerate(drawn)
    }

    letters, key_letters = int(width * _LETTERS_PER_INCH), 6
    labels = [_wrapped(agent, letters - key_letters) for agent in drawn]
    columns = min(len(labels), max(1, letters // (max(map(len, labels)) + key_letters)))
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    height = _PANEL_HEIGHT * down + 0.18 * legend_lines + 0.1
    figure = Figure(figsize=(width, height), layout="constrained")
    for position, panel in enumerate(panels):
        axes = figure.add_subplot(down, across, position + 1)
        axes.set_title(_wrapped(panel.task.name, letters // across - 4))
        _draw_panel(axes, panel, styles)
        # A label that all panels share stands only at the picture's edge.
        if position + across >= len(panels) or len({one.axis for one in panels}) > 1:
            axes.set_xlabel("Environment steps" if panel.axis == "frames" else "Updates")
        if position % across == 0 or len({one.task.measure for one in panels}) > 1:
            axes.set_ylabel(f"{tables.MEASURES[panel.task.measure].capitalize()} (IQM)")
    keys = [Line2D([], [], linewidth=1.4, **style) for style in styles.values()]  # type: ignore[arg-type]
    figure.legend(keys, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _draw_panel(axes: Axes, panel: Panel, styles: Mapping[str, Mapping[str, Any]]) -> None:
    for agent, (steps, value, low, high) in panel.curves.items():
        style, is_point = styles[agent], len(steps) == 1
        axes.plot(steps, value, marker="o" if is_point else "", linewidth=1.4, **style)
        if low is None or high is None:
            continue
        if is_point:
            axes.vlines(steps, low, high, color=style["color"], alpha=0.5)
        else:
            axes.fill_between(steps, low, high, color=style["color"], alpha=0.18, linewidth=0)
    axes.set_axisbelow(True)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params("y", nbins=5)


def _wrapped(name: str, letters: int) -> str:
    return textwrap.fill(printable(name), letters, break_on_hyphens=False)


def _rendered(figure: Figure, name: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=name.rpartition(".")[2], dpi=300, metadata=_PICTURES[name])
    return content.getvalue()
