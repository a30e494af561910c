"""The report of a dataset: its summary in words, and as one HTML page.

The terminal and the page show the same `facts` and `field_rows`. The page has no scripts and
fetches nothing, and all text in it is escaped, since names and messages may come from a file.
"""

import base64
import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.spaces import Space, describe_space
from rbtool.data.statistics import FieldStatistics
from rbtool.data.steps import ACTION, OBSERVATION, dotted
from rbtool.wording import counted, describe_spread, listed, number, printable

FIELD_COLUMNS = ("Field", "shape", "dtype", "mean", "std", "min", "max")
PAGE_MARK = '<meta name="generator" content="rbtool">'
"""Every page has this near its start, so that a later report knows that it may replace it."""
_MOST_NAMED_ROWS = 24
_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2430; max-width: 1080px;
       margin: 1.5em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.4em; margin-bottom: .5em } h1 small { color: #667; font-weight: 400 }
h2 { font-size: 1.05em; margin: 1.3em 0 .4em; border-bottom: 1px solid #dde }
table { border-collapse: collapse } td, th { padding: .1em 1.3em .1em 0; text-align: left }
.facts td:first-child { color: #667; white-space: nowrap; vertical-align: top }
.fields td { white-space: pre } .fields tr > :nth-child(n+4) { text-align: right }
.problem { margin: .4em 0; padding: .35em .7em; border-left: 4px solid #9ab; background: #f3f5f8 }
.warning { border-color: #e0a020; background: #fdf6e6 }
.error { border-color: #d1403d; background: #fdeceb }
.problem small, .skipped { color: #667 } img { width: 100% }
"""


def facts(summary: Summary) -> dict[str, str]:
    """Return the main facts about a dataset by their labels, without those that do not apply."""
    figures, metadata, parts = summary.to_json(), summary.metadata, summary.parts or {}
    action_names = metadata.action_labels or metadata.action_names
    origins = dict.fromkeys(map(_describe_origin, metadata.provenance))
    found = {
        "Steps": f"{summary.steps:,}, with {counted(summary.transitions, 'transition')}",
        "Episodes": "{episodes:,} finished ({terminated:,} terminated, {truncated:,} "
        "truncated), {unfinished_episodes:,} unfinished".format_map(figures),
        "Return": describe_spread(figures["return"]),
        "Length": describe_spread(figures["length"]),
        "Environment": metadata.env or "not recorded",
        "Observations": _describe_values(metadata.observation_space, metadata.observation_names),
        "Actions": _describe_values(metadata.action_space, action_names),
        "Made by": listed(list(origins), 3),
        **{role.capitalize(): _describe_part(part) for role, part in parts.items()},
        "Priorities": describe_spread(parts.get("sampler", {}).get("priorities")),
    }
    return {label: str(fact) for label, fact in found.items() if fact}


def _describe_values(space: Space | None, names: list[str] | None) -> str:
    described = "space not recorded" if space is None else describe_space(space)
    return f"{listed(names, 8)}; {described}" if names else described


def _describe_part(part: Mapping[str, Any]) -> str:
    given = dict(part["options"])
    options = [f"{name}={value}" for name, value in given.items() if value is not None]
    kind = _class_name(part["type"])
    return f"{kind}({', '.join(options)})" if options else kind


def _describe_origin(entry: Any) -> str:
    """Say in a few words what an entry of the provenance records."""
    match entry:
        case {"converted_from": format, "source": source}:
            return f"rbtool convert, from {source} ({format})"
        case {"config": {"mode": mode, "agent": {"_target_": str(agent)}}}:
            return f"rbtool train, {mode} {_class_name(agent)}"
        case {"config": {"policy": dict(policy), "seed": seed}}:
            actor = policy.get("path") or _class_name(policy.get("_target_"))
            return f"rbtool collect, {actor}, seed {seed}"
        case dict():
            short = []
            for name, value in entry.items():
                text = " ".join(map(str, value)) if type(value) is list else value
                if text and len(str(text)) <= 40:
                    short.append(f"{name} {text}")
            return listed(short, 4)
    return str(entry)[:80]


def _class_name(path: object) -> str:
    return str(path).rpartition(".")[2]


@np.errstate(all="ignore")
def field_rows(summary: Summary) -> list[list[str]]:
    """Return a table row for each field, and under it one for each value that has a name."""
    metadata, rows = summary.metadata, []
    names = {OBSERVATION: metadata.observation_names, ACTION: metadata.action_names}
    for key, field in summary.fields.items():
        described = field.to_json()
        figures = (number(described[name]) for name in FIELD_COLUMNS[3:])
        rows.append([dotted(key), str(described["shape"]), described["dtype"], *figures])
        rows += _named_rows(field, names.get(key) or [])
    return rows


def _named_rows(field: FieldStatistics, names: list[str]) -> list[list[str]]:
    if not (field.numeric and 1 < len(names) == field.mean.size <= _MOST_NAMED_ROWS):
        return []
    columns = (values.ravel().tolist() for values in (field.mean, field.std, field.low, field.high))
    return [
        [f"  {name}", "", "", *map(number, row)] for name, *row in zip(names, *columns, strict=True)
    ]


def html_page(dataset: Dataset, summary: Summary) -> str:
    """Return the report as a page. The dataset is read once more, for the episodes to plot."""
    from rbtool.analysis.plots import draw_plots  # Matplotlib is slow to import.

    source = _escape(summary.source)
    lines = [
        f'<!doctype html><html lang="en"><head><meta charset="utf-8">{PAGE_MARK}',
        f'<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{source}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{source} <small>{_escape(summary.format)}</small></h1>",
        _html_table("facts", facts(summary).items()),
        "<h2>Checks</h2>",
        *map(_html_problem, summary.problems),
    ]
    if all(problem.severity == "info" for problem in summary.problems):
        lines.append("<p>No problems found.</p>")
    if skipped := "; ".join(summary.skipped_checks):
        lines.append(f'<p class="skipped">Not checked: {_escape(skipped)}.</p>')
    for title, svg in draw_plots(dataset, summary):
        image = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
        lines += [f"<h2>{_escape(title)}</h2>", f'<img alt="{_escape(title)}" src="{image}">']
    lines += ["<h2>Fields</h2>", _html_table("fields", field_rows(summary), FIELD_COLUMNS)]
    return "\n".join([*lines, "</body></html>\n"])


def _html_problem(problem: Problem) -> str:
    rows = f" Rows {', '.join(map(str, problem.rows))}." if len(problem.rows) > 1 else ""
    message = re.sub(r"`([^`]+)`", r"<code>\1</code>", _escape(problem.message))
    return (
        f'<p class="problem {problem.severity}"><b>{problem.severity.capitalize()}.</b> '
        f"{message} <small>{rows} {_escape(problem.kind)}</small></p>"
    )


def _html_table(kind: str, rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    lines = [_html_row("th", header)] if header else []
    lines += [_html_row("td", cells) for cells in rows]
    return f'<table class="{kind}">{"".join(lines)}</table>'


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _escape(text: str) -> str:
    return html.escape(printable(text))
