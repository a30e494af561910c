"""The order and the look of the page's sections, for one policy and for a ranking of several."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from rbtool.analysis.drawing import page_style
from rbtool.analysis.markup import Content, Markup, tag, whole_page
from rbtool.evaluation.judge.judge import Judge
from rbtool.evaluation.page import verdicts
from rbtool.evaluation.page.charts import LOG, POLICY
from rbtool.evaluation.page.exhibits import PolicyExhibits, Room
from rbtool.evaluation.page.log_exhibits import LogExhibits
from rbtool.evaluation.page.verdicts import Json
from rbtool.evaluation.phrases import describe_data, describe_updates
from rbtool.models.policy import Policy
from rbtool.version import __version__

_ROOM_ALONE = Room(measurements=6, actions=3, responses=12)
_ROOM_IN_RANKING = Room(measurements=2, actions=1, responses=3)
_MOST_FORECASTS = 3
_MOST_CHARTED_POLICIES = 4
_STYLE = (
    f"""
.policy {{ --ink: {POLICY} }} .log {{ --ink: {LOG} }}
"""
    + """
.better { --ink: #17703f; --tint: #eaf6ee } .worse { --ink: #b3261e; --tint: #fdeceb }
.unknown { --ink: #8a5d00; --tint: #fdf6e6 }
h1 { margin-bottom: 0 } h1 + p { margin-top: .2em }
h2 { font-size: 1.2em; margin-top: 1.8em } h3 { font-size: 1.05em; margin: 1.6em 0 .4em }
p, ul { max-width: 54em; margin: .6em 0 } p.problem { max-width: none }
.aside { color: #59616e } a { color: inherit } summary { cursor: pointer; color: #59616e }
.verdict { margin: .8em 0; padding: .7em 1em; border-left: 8px solid var(--ink);
           background: var(--tint); font-size: 1.1em }
.verdict strong { font-size: 1.6em; color: var(--ink) } .verdict p { margin: .2em 0 }
.intervals { display: grid; grid-template-columns: auto auto 1fr; column-gap: 1.5em;
             align-items: center }
.bar, .sides { display: block; width: 100%; height: 32px; overflow: visible }
.sides { grid-column: -2; height: 20px; fill: #59616e; font-size: 13px }
.bar line { stroke: var(--ink); stroke-width: 4 } .bar circle { fill: var(--ink); stroke: #fff }
.bar .zero { stroke: #1d2430; stroke-width: 1 }
td, th { vertical-align: top } th { vertical-align: bottom }
.figures { margin: .7em 0; font-variant-numeric: tabular-nums; overflow-wrap: break-word }
.figures tr > * { padding: .2em 1.4em .2em 0; border-bottom: 1px solid #e6e8ee }
.figures tr > :first-child, .ranking a { overflow-wrap: anywhere; min-width: 6.5em }
.figures tr > :last-child { padding-right: 0 } .facts td { padding-bottom: .35em }
.ranking { width: 100% } .ranking tr > :first-child { min-width: 1.3em; padding-right: .3em }
.ranking tr > :nth-child(4) { width: 26% } .ranking .bar { height: 16px }
.ranking b { color: var(--ink); white-space: nowrap }
.ranking small { display: block; color: #59616e }
.charts { display: grid; grid-template-columns: repeat(3, minmax(0, 1fr)); gap: .6em 1.2em;
          align-items: end; margin: .7em 0 }
.charts .figures { margin: 0 0 .6em; font-size: .85em; align-self: start }
.charts .figures tr > * { padding-right: .6em }
figure { margin: 0 } figcaption { color: #59616e; font-size: .92em } figcaption b { color: #1d2430 }
img { display: block } .whole { white-space: nowrap }
.legend { display: flex; flex-wrap: wrap; gap: .1em 1.3em; max-width: none; font-size: .92em }
.key { display: inline-block; width: 1.1em; border-top: .7em solid; margin-right: .4em }
.key.dashed { width: 1.5em; border-top: 2px dashed; vertical-align: middle }
@media screen and (max-width: 720px) {
  .charts { grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)) }
  .intervals { grid-template-columns: auto 1fr } .intervals b { text-align: right }
  .intervals svg { grid-column: 1 / -1; height: 24px }
  .figures { font-size: .87em } .figures tr > * { padding-right: .7em }
  .ranking tr > :nth-child(n+5) { display: none } .ranking tr > :nth-child(4) { width: 42% }
  .figures:not(.ranking) { display: block; overflow-x: auto }
  .facts td { display: block; padding-right: 0 } .facts td:first-child { padding-bottom: 0 }
}
@media print {
  body { font-size: 12px; margin: 0; print-color-adjust: exact }
  h2, h3, .legend, p:has(+ table) { break-after: avoid }
  figure, tr, .charts table, .verdict, .problem, .intervals { break-inside: avoid }
  .ranked { break-before: page } details::details-content { content-visibility: visible }
}
"""
)


def verdict_page(judge: Judge, judged: Sequence[tuple[Policy, Json]], reward: str | None) -> str:
    """Return the page for the policies that a judge has given its verdicts on.

    Args:
        judged: Each policy, with the JSON that `evaluate` gives for it.
        reward: The schema's formula or column for the reward.
    """
    judged = sorted(judged, key=lambda pair: pair[1].get("rank", 1))
    reports = [report for _, report in judged]
    limits = [one["limit"] for one in reports[0]["estimate"]["limits"] if one["policy"]]
    log = LogExhibits(judge, [policy for policy, _ in judged], limits)
    if len(judged) == 1:
        title, body = f"Verdict on {_short_names(reports)[0]}", _alone(log, *judged[0], reward)
    else:
        title, body = f"Verdicts on {len(judged)} policies", _ranking(log, judged, reward)
    assumed = _section("What was assumed", verdicts.assumptions(reports, log.is_one_step))
    footer = tag("p.aside", f"Made by rbtool {__version__}, with seed {log.steps.seed}.")
    with page_style():
        return whole_page(title, _STYLE, [tag("h1", title), *body, assumed, footer])


def _alone(log: LogExhibits, policy: Policy, report: Json, reward: str | None) -> Iterator[Content]:
    estimate, exhibits = report["estimate"], PolicyExhibits(log, policy, _ROOM_ALONE)
    yield tag("p.aside", f"{_describe_policy(report)}, judged on {describe_data(report)}.")
    yield verdicts.verdict(report, exhibits.cautions())
    yield verdicts.what_counts(reward)
    yield _section("Value", _values(log, estimate), verdicts.explanation(estimate, log.is_one_step))
    yield _section("Risk", verdicts.risk(estimate, log.is_one_step))
    yield _effects(log, estimate)
    yield _behaviour(exhibits, "h2")
    if log.model:
        checks = tag("h3", "Checks of the estimate"), verdicts.checks(estimate)
        yield _section("How well the simulator predicts", log.forecasts(_MOST_FORECASTS), checks)
    else:
        missing = tag("p", "There are no simulated runs, and so no forecasts to test.")
        yield _section("Checks of the estimate", missing, verdicts.checks(estimate))


def _ranking(
    log: LogExhibits, judged: Sequence[tuple[Policy, Json]], reward: str | None
) -> Iterator[Content]:
    reports = [report for _, report in judged]
    names, first = _short_names(reports), reports[0]["estimate"]
    yield tag("p.aside", f"Judged on {describe_data(reports[0])}.")
    yield _section(
        "Ranking",
        verdicts.ranking(reports, names),
        verdicts.what_counts(reward),
        verdicts.explanation(first, log.is_one_step),
    )
    yield _effects(log, first)
    for (policy, report), name in zip(judged, names, strict=True):
        rank, estimate = report["rank"], report["estimate"]
        exhibits = PolicyExhibits(log, policy, _ROOM_IN_RANKING)
        is_charted = rank <= _MOST_CHARTED_POLICIES
        yield tag(
            "section.ranked" if is_charted else "section",
            tag("h2", f"Rank {rank}: {name}"),
            tag("p.aside", f"{_describe_policy(report)}."),
            verdicts.verdict(report, exhibits.cautions()),
            _section("Value", _values(log, estimate), level="h3"),
            _section("Risk", verdicts.risk(estimate, log.is_one_step), level="h3"),
            _behaviour(exhibits, "h3") if is_charted else None,
            _section("Checks of the estimate", verdicts.checks(estimate), level="h3"),
            None if is_charted else tag("p.aside", "For its charts, evaluate this run alone."),
            id=f"rank-{rank}",
        )
    if log.model:
        yield _section("How well the simulator predicts", log.forecasts(_MOST_FORECASTS))


def _values(log: LogExhibits, estimate: Json) -> Iterator[Content]:
    yield verdicts.intervals(estimate)
    if not (log.steps.can_end or log.is_one_step or estimate["warnings"]):
        yield verdicts.per_step(estimate)


def _effects(log: LogExhibits, estimate: Json) -> Markup:
    content: Content = verdicts.learned_effects(estimate)
    if not (log.is_one_step or log.steps.system_names):
        content = tag("p", "Effects are learned only on measured amounts, and this log has none.")
    return _section("What each action was learned to do", content)


def _behaviour(exhibits: PolicyExhibits, level: str) -> Iterator[Content]:
    yield _section("Simulated runs beside logged ones", exhibits.runs(), level=level)
    yield _section("How the policy responds", exhibits.responses(), level=level)
    yield _section("How far it moves the actuators", exhibits.actuators(), level=level)


def _section(heading: str, *contents: Content, level: str = "h2") -> Markup:
    return tag("section", tag(level, heading), contents)


def _describe_policy(report: Json) -> str:
    updates = describe_updates(report)
    policy = f"The {report['checkpoint']} policy of {report['run']}"
    return f"{policy} (updates: {updates})" if updates else policy


def _short_names(reports: Sequence[Json]) -> list[str]:
    """Name the runs without the folders that they all share."""
    parts = [Path(report["run"]).parts or (".",) for report in reports]
    levels = zip(*(one[:-1] for one in parts), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    return [str(Path(*one[shared:])).removesuffix(".safetensors") for one in parts]
