"""The report of a dataset: its summary in words, and as one HTML page.

The terminal and the page show the same `facts` and `field_rows`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rbtool.analysis.markup import Content, picture, problem_box, table, tag, whole_page
from rbtool.analysis.summary import Summary
from rbtool.data.action_parts import describe_labels
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.spaces import Space, describe_space
from rbtool.data.statistics import FieldStatistics
from rbtool.data.steps import ACTION, OBSERVATION, dotted
from rbtool.wording import counted, describe_spread, listed, number

FIELD_COLUMNS = ("Field", "shape", "dtype", "mean", "std", "min", "max")
_MOST_NAMED_ROWS = 24
_STYLE = ".fields td { white-space: pre } .fields tr > :nth-child(n+4) { text-align: right }"


def facts(summary: Summary) -> dict[str, str]:
    """Return the main facts about a dataset by their labels, without those that do not apply."""
    figures, metadata, parts = summary.to_json(), summary.metadata, summary.parts or {}
    action_names = describe_labels(metadata.action_labels) or metadata.action_names
    origins = dict.fromkeys(map(_describe_origin, metadata.provenance))
    found = {
        "Steps": f"{summary.steps:,}, with {counted(summary.transitions, 'transition')}",
        "Episodes": "{episodes:,} finished ({terminated:,} terminated, {truncated:,} "
        "truncated), {unfinished_episodes:,} unfinished".format_map(figures),
        "Return": describe_spread(figures["return"]),
        "Length": describe_spread(figures["length"]),
        "Environment": metadata.env or "not recorded",
        "Observations": _describe_values(metadata.observation_space, metadata.observation_names),
        "Categories": "; ".join(_describe_categories(summary)),
        "Actions": _describe_values(metadata.action_space, action_names),
        "Made by": listed(list(origins), 3),
        **{role.capitalize(): _describe_part(part) for role, part in parts.items()},
        "Priorities": describe_spread(parts.get("sampler", {}).get("priorities")),
    }
    return {label: str(fact) for label, fact in found.items() if fact}


def _describe_values(space: Space | None, names: list[str] | None) -> str:
    described = "space not recorded" if space is None else describe_space(space)
    return f"{listed(names, 8)}; {described}" if names else described


def _describe_categories(summary: Summary) -> Iterator[str]:
    """Yield each category with the shares of its labels, the commonest first."""
    for name, counts in summary.label_counts.items():
        labels, shares = (
            (summary.metadata.observation_labels or {})[name],
            counts / max(1, summary.steps),
        )
        parts = [f"{labels[n]} ({shares[n]:.1%})" for n in np.argsort(-counts, kind="stable")]
        yield f"{name}: {listed(parts, 8)}"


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

    body: list[Content] = [
        tag("h1", summary.source, " ", tag("small", summary.format)),
        table("facts", facts(summary).items()),
        tag("h2", "Checks"),
        *map(_html_problem, summary.problems),
    ]
    if all(problem.severity == "info" for problem in summary.problems):
        body.append(tag("p", "No problems found."))
    if skipped := "; ".join(summary.skipped_checks):
        body.append(tag("p.aside", f"Not checked: {skipped}."))
    for title, svg in draw_plots(dataset, summary):
        body += [tag("h2", title), picture(title, svg)]
    body += [tag("h2", "Fields"), table("fields", field_rows(summary), FIELD_COLUMNS)]
    return whole_page(summary.source, _STYLE, body)


def _html_problem(problem: Problem) -> Content:
    rows = f"Rows {', '.join(map(str, problem.rows))}. " if len(problem.rows) > 1 else ""
    return problem_box(problem.severity, problem.message, rows + problem.kind)
