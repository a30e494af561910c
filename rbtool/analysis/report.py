"""A dataset's summary as one HTML page, with no scripts and nothing to fetch."""

import base64
import html
import re
import warnings
from collections.abc import Iterable, Sequence

from rbtool.analysis.facts import FIELD_COLUMNS, facts, field_rows
from rbtool.analysis.plots import plots
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset, Problem
from rbtool.wording import printable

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
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
MARK = '<meta name="generator" content="rbtool">'


def page(dataset: Dataset, summary: Summary) -> str:
    body = [
        f"<h1>{_text(summary.source)} <small>{_text(summary.format)}</small></h1>",
        _table("facts", facts(summary).items()),
        "<h2>Checks</h2>",
        *map(_problem, summary.problems),
    ]
    if all(problem.severity == "info" for problem in summary.problems):
        body.append("<p>No problems found.</p>")
    if summary.skipped_checks:
        body.append(
            f'<p class="skipped">Not checked: {_text("; ".join(summary.skipped_checks))}.</p>'
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        for title, svg in plots(dataset, summary):
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
            body += [f"<h2>{_text(title)}</h2>", f'<img alt="{_text(title)}" src="{source}">']
    body += ["<h2>Fields</h2>", _table("fields", field_rows(summary), FIELD_COLUMNS)]
    head = [
        f'<!doctype html><html lang="en"><head><meta charset="utf-8">{MARK}',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_text(summary.source)}</title><style>{_STYLE}</style></head><body>",
    ]
    return "\n".join([*head, *body, "</body></html>\n"])


def _problem(problem: Problem) -> str:
    rows = f" Rows {', '.join(map(str, problem.rows))}." if len(problem.rows) > 1 else ""
    message = re.sub(r"`([^`]+)`", r"<code>\1</code>", _text(problem.message))
    return (
        f'<p class="problem {problem.severity}"><b>{problem.severity.capitalize()}.</b> '
        f"{message} <small>{rows} {_text(problem.kind)}</small></p>"
    )


def _table(kind: str, rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = [line("th", header)] * bool(header) + [line("td", cells) for cells in rows]
    return f'<table class="{kind}">{"".join(lines)}</table>'


def _text(text: str) -> str:
    return html.escape(printable(text))
