"""A summary in words, for the terminal and for the page alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rbtool.analysis.summary import Summary
from rbtool.data.spaces import Space, describe_space
from rbtool.data.statistics import FieldStatistics
from rbtool.data.steps import dotted
from rbtool.wording import counted, describe_spread, listed, number

FIELD_COLUMNS = ("Field", "shape", "dtype", "mean", "std", "min", "max")


def facts(summary: Summary) -> dict[str, str]:
    report, metadata = summary.to_json(), summary.metadata
    found = {
        "Steps": f"{summary.steps:,}, with {counted(summary.transitions, 'transition')}",
        "Episodes": "{episodes:,} finished ({terminated:,} terminated, {truncated:,} "
        "truncated), {unfinished_episodes:,} unfinished".format_map(report),
        "Return": describe_spread(report["return"]),
        "Length": describe_spread(report["length"]),
        "Environment": metadata.env or "not recorded",
        "Observations": _space(metadata.observation_space, metadata.observation_names),
        "Actions": _space(metadata.action_space, metadata.action_labels or metadata.action_names),
        "Made by": listed(list(dict.fromkeys(map(_origin, metadata.provenance))), 3),
        **{role.capitalize(): _part(part) for role, part in (summary.parts or {}).items()},
        "Priorities": describe_spread((summary.parts or {}).get("sampler", {}).get("priorities")),
    }
    return {label: str(fact) for label, fact in found.items() if fact}


@np.errstate(all="ignore")
def field_rows(summary: Summary) -> list[list[str]]:
    """A row for each field, and under it one for each value that has a name."""
    metadata, rows = summary.metadata, []
    names = {"observation": metadata.observation_names, "action": metadata.action_names}
    for key, field in summary.fields.items():
        report = field.to_json()
        figures = (number(report[name]) for name in FIELD_COLUMNS[3:])
        rows.append([dotted(key), str(report["shape"]), report["dtype"], *figures])
        rows += _named_rows(field, names.get(dotted(key)) or [])
    return rows


def _named_rows(field: FieldStatistics, names: list[str]) -> list[list[str]]:
    if not (field.numeric and 1 < len(names) == field.mean.size <= 24):
        return []
    columns = (values.ravel().tolist() for values in (field.mean, field.std, field.low, field.high))
    return [
        [f"  {name}", "", "", *map(number, row)] for name, *row in zip(names, *columns, strict=True)
    ]


def _space(space: Space | None, names: list[str] | None) -> str:
    described = "space not recorded" if space is None else describe_space(space)
    return f"{listed(names, 8)}; {described}" if names else described


def _part(part: Mapping[str, Any]) -> str:
    options = [f"{k}={v}" for k, v in dict(part["options"]).items() if v is not None]
    name = str(part["type"]).rpartition(".")[2]
    return f"{name}({', '.join(options)})" if options else name


def _origin(entry: Any) -> str:
    match entry:
        case {"converted_from": format, "source": source}:
            return f"rbtool convert, from {source} ({format})"
        case {"config": {"mode": mode, "agent": {"_target_": str(agent)}}}:
            return f"rbtool train, {mode} {agent.rpartition('.')[2]}"
        case {"config": {"policy": dict(policy), "seed": seed}}:
            return f"rbtool collect, {policy.get('path') or _actor(policy)}, seed {seed}"
        case dict():
            texts = {k: " ".join(map(str, v)) if type(v) is list else v for k, v in entry.items()}
            short = (f"{k} {v}" for k, v in texts.items() if v and len(str(v)) <= 40)
            return listed(list(short), 4)
    return str(entry)[:80]


def _actor(policy: Mapping[str, Any]) -> str:
    return str(policy.get("_target_")).rpartition(".")[2]
