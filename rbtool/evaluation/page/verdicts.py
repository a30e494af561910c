"""The sections that word the judge's own figures. They read only the JSON of `evaluate`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from rbtool.analysis.markup import Content, Markup, problem_box, table, tag, with_code
from rbtool.evaluation.judge.estimator import Risk
from rbtool.evaluation.judge.limit_findings import LIMIT_KINDS
from rbtool.evaluation.page.elements import number_table, three_digits, unbroken
from rbtool.evaluation.phrases import (
    METHODS,
    describe_data,
    describe_interval,
    describe_starts,
    explain_risk,
    explain_values,
    limit_figures,
    numbers_to,
    risk_figures,
)
from rbtool.wording import counted

Json: TypeAlias = Mapping[str, Any]

_LOOKS = {"better": "better", "worse": "worse", "cannot tell": "unknown"}
_MOST_LISTED_ACTIONS = 8
_WORSE_TAIL = 0.1
"""A worst tenth that is below the log's by this share of the log's own shortfall is pointed out."""
_CHECKS = {
    "log": ("Against the log", "The logged returns are {} what the method predicts for them."),
    "second_method": ("Against a second method", "It puts the policy's value {} the estimate."),
}


def verdict(report: Json, cautions: Sequence[str]) -> Iterator[Content]:
    """Give the answer and its warnings, and what else should give a reader pause."""
    estimate = report["estimate"]
    answer, gain = estimate["verdict"], describe_interval(estimate["improvement"])
    yield tag(
        f"div.verdict.{_LOOKS[answer]}",
        tag("strong", answer.capitalize()),
        tag("p", estimate["sentence"]),
        None if _is_doubted(estimate) else tag("p", f"The estimated improvement is {gain}."),
    )
    for message, kind in zip(estimate["warnings"], estimate["warning_kinds"], strict=True):
        yield problem_box("warning", message, kind)
    for caution in (*_cautions(report), *cautions):
        yield tag("p.problem", tag("b", "Note."), " ", caution)


def _cautions(report: Json) -> Iterator[str]:
    estimate = report["estimate"]
    own, logged = estimate["risk"]["policy"], estimate["risk"]["data"]
    if _terminates_more(estimate) and estimate["verdict"] != "better":  # Its sentence says so.
        yield (
            f"The policy terminates more often than the log did, in {risk_figures(own)[0]} of runs "
            f"against {risk_figures(logged)[0]}."
        )
    if own and estimate["verdict"] == "better":
        shortfall = abs(estimate["data_value"]["value"] - logged["worst_tenth"])
        if own["worst_tenth"] < logged["worst_tenth"] - _WORSE_TAIL * shortfall:
            yield (
                "The policy is better on average, but its worst tenth of runs earn less than the "
                f"log's: {risk_figures(own)[1]} against {risk_figures(logged)[1]}."
            )
    if report["trained_on"]:
        yield "The policy was trained on the steps that it is judged on, which can flatter it."


def _is_doubted(estimate: Json) -> bool:
    """Return whether a warning bears on the values, which one about a limit does not."""
    return any(kind not in LIMIT_KINDS for kind in estimate["warning_kinds"])


def _terminates_more(estimate: Json) -> bool:
    own, logged = estimate["risk"]["policy"], estimate["risk"]["data"]
    return bool(own) and Risk(**own).ends_more_often(Risk(**logged))


def what_counts(reward: str | None) -> Content:
    """Say what "better" means, given the schema's formula or column for the reward."""
    named = (", ", tag("code", reward)) if reward and reward != "reward" else None
    return tag(
        "p.aside",
        "Better means a higher sum of the log's reward",
        named,
        ". Whatever that leaves out, such as wear, does not count in a verdict, and a safety limit "
        "counts only if the schema's ",
        tag("code", "limits"),
        " has it.",
    )


def intervals(estimate: Json) -> Iterator[Content]:
    """Draw the three intervals on one scale, on which an improvement of 0 is the log's value."""
    data, gain = estimate["data_value"], estimate["improvement"]
    rows = [
        ("Policy's value", "policy", estimate, data["value"]),
        ("Log's value", "log", data, data["value"]),
        ("Improvement", _LOOKS[estimate["verdict"]], gain, 0.0),
    ]
    scale = _scale([one[end] - zero for *_, one, zero in rows for end in ("low", "high")])
    drawn = [
        (
            tag("span", name),
            tag("b", unbroken(describe_interval(one))),
            _bar(one, zero, scale, look),
        )
        for name, look, one, zero in rows
    ]
    yield tag("div.intervals", drawn, _zero_label(scale))
    if _is_doubted(estimate):
        yield tag("p", "Given the warnings, the truth may lie far outside these intervals.")


def per_step(estimate: Json) -> Content:
    """Give the values of a system that never terminates in the units of its reward."""
    share = 1 - estimate["gamma"]
    own, logged = three_digits(estimate["value"] * share, estimate["data_value"]["value"] * share)
    return tag("p", f"Per step, the policy earns about {own}, and the log earned {logged}.")


def explanation(estimate: Json, is_one_step: bool) -> Content:
    of_decisions = (
        "A value is the mean reward of a decision. In brackets is a "
        f"{estimate['level']:.0%} interval, from resampling the log."
    )
    return tag(
        "p.aside",
        of_decisions if is_one_step else explain_values(estimate),
        " The upright line marks the log's value, which is an improvement of 0. A verdict needs "
        "the improvement's whole interval on one side of it, and no warning.",
    )


def _scale(offsets: Sequence[float]) -> tuple[float, float]:
    """Return the ends of a scale that holds these offsets from 0, with room on both sides of 0."""
    low, high = min(0, *offsets), max(0, *offsets)
    size = high - low or 1
    return min(low - 0.03 * size, -0.25 * size), max(high + 0.03 * size, 0.25 * size)


def _place(offset: float, scale: tuple[float, float]) -> str:
    return f"{(offset - scale[0]) / (scale[1] - scale[0]):.2%}"


def _bar(interval: Json, zero: float, scale: tuple[float, float], look: str) -> Markup:
    value, low, high = (_place(interval[name] - zero, scale) for name in ("value", "low", "high"))
    origin = _place(0, scale)
    return tag(
        f"svg.bar.{look}",
        tag("line.zero", x1=origin, x2=origin, y1="0%", y2="100%"),
        tag("line", x1=low, x2=high, y1="50%", y2="50%"),
        tag("circle", cx=value, cy="50%", r=5),
    )


def _zero_label(scale: tuple[float, float]) -> Markup:
    origin = {"x": _place(0, scale), "y": 14}
    return tag(
        "svg.sides",
        tag("text", "worse", dx=-14, style="text-anchor: end", **origin),
        tag("text", "0", style="text-anchor: middle", **origin),
        tag("text", "better", dx=14, **origin),
    )


def risk(estimate: Json, is_one_step: bool) -> Iterator[Content]:
    found = estimate["risk"]
    names = ("Runs that terminate", "What the worst tenth earn, on average")
    rows = list(zip(names, *(risk_figures(found[who]) for who in ("policy", "data")), strict=True))
    yield number_table(rows[is_one_step:], ("", "Policy", "Log"))
    if found["policy"] is None:
        cause = "Fitted Q evaluation gives only a mean"
        if estimate["method"] != "fqe":
            cause = "The log never took the policy's actions"
        yield tag("p", f"{cause}, so the policy's risk is unknown.")
    meaning = (
        f"{explain_risk(estimate)} To terminate is to end for good, as by a trip or at a goal, and "
        "not by a time limit."
    )
    yield tag(
        "p.aside",
        "Each decision counts as a run of its own." if is_one_step else meaning,
        " These figures have no intervals, and cover only the kinds of failure that were logged.",
    )
    if estimate["limits"]:
        yield from _limits(estimate["limits"])


def _limits(findings: Sequence[Json]) -> Iterator[Content]:
    rows = [(tag("code", one["limit"]), *limit_figures(one), one["outcome"]) for one in findings]
    yield number_table(rows, ("Steps that break a limit", "Policy", "Log", "Outcome"))
    yield tag(
        "p.aside",
        "A limit is kept if the policy's whole interval lies at or below the log's own count. No "
        "policy is better unless it keeps them all.",
    )


def learned_effects(estimate: Json) -> Iterator[Content]:
    sentences = [tag("li", sentence) for sentence in estimate["learned"]]
    yield tag("ul", sentences[:_MOST_LISTED_ACTIONS])
    if rest := sentences[_MOST_LISTED_ACTIONS:]:
        yield tag("details", tag("summary", counted(len(rest), "more action")), tag("ul", rest))
    advice = (
        "Check this against what you know. An effect in the wrong direction means that the logged "
        "actions answered something that was not logged, such as a disturbance that an operator "
        "saw. Then trust nothing on this page, and state the true effect in the schema's `effects`."
    )
    yield tag("p.aside", with_code(advice))


def checks(estimate: Json) -> Iterator[Content]:
    """Say how the estimate fared against the log and a second method, and how far it strays."""
    rows = [
        (name, _describe_check(wording, found))
        for key, (name, wording) in _CHECKS.items()
        if (found := estimate["checks"][key])
    ]
    where = "the states it would meet" if estimate["method"] != "fqe" else "the logged states"
    rows += [
        (
            "Untried actions",
            f"In {estimate['unsupported_share']:.1%} of {where}, the log has nothing like the "
            "policy's action.",
        ),
        (
            "Unseen states",
            f"The policy would spend {estimate['outside_share']:.1%} of its time well outside the "
            "states that the log covers.",
        ),
    ]
    yield table("facts", rows)


def _describe_check(wording: str, found: Json) -> str:
    amount, chance = found["amount"], 2 * found["standard_error"]
    if not (amount or chance):
        return "There was no difference to measure."
    size, allowed = numbers_to(max(abs(amount), chance) / 10, [abs(amount), chance])
    result = wording.format(f"{size} {'above' if amount > 0 else 'below'}")
    if abs(amount) <= chance:
        return f"{result} That is within chance, which explains up to {allowed}."
    return f"{result} Chance explains only {allowed}, so the interval was widened."


def ranking(reports: Sequence[Json], names: Sequence[str]) -> Iterator[Content]:
    """Tabulate reports that are in the order of their ranks."""
    estimates = [report["estimate"] for report in reports]
    scale = _scale([one["improvement"][end] for one in estimates for end in ("low", "high")])
    warnings = [[*zip(one["warnings"], one["warning_kinds"], strict=True)] for one in estimates]
    for message, kind in warnings[0]:
        if all((message, kind) in own for own in warnings):
            yield problem_box("warning", message, kind)
    rows: list[Sequence[Content]] = []
    for report, name, estimate in zip(reports, names, estimates, strict=True):
        look, gain = _LOOKS[estimate["verdict"]], estimate["improvement"]
        warned = counted(len(estimate["warnings"]), "warning") if estimate["warnings"] else None
        ends = "terminates more" if _terminates_more(estimate) else None
        rows.append(
            (
                str(report["rank"]),
                tag("a", name, href=f"#rank-{report['rank']}"),
                (tag(f"b.{look}", estimate["verdict"]), tag("small", warned), tag("small", ends)),
                (unbroken(describe_interval(gain)), _bar(gain, 0, scale, look)),
                describe_interval(estimate),
                *risk_figures(estimate["risk"]["policy"]),
            )
        )
    first = estimates[0]
    logged = describe_interval(first["data_value"]), *risk_figures(first["risk"]["data"])
    rows.append(("", "The log", "", _zero_label(scale), *logged))
    header = ("", "Policy", "Verdict", "Improvement", "Value", "Terminates", "Worst tenth")
    yield number_table(rows, header, "figures.ranking")
    if any(map(_is_doubted, estimates)):
        yield tag("p", "A value with a warning may be far too high, so it ranks after the others.")
    yield tag(
        "p",
        "Each verdict compares a policy with the log, and not with the other policies. The best "
        "of many estimates tends to be a little too high. ",
        first["condition"],
    )


def assumptions(reports: Sequence[Json], is_one_step: bool) -> Iterator[Content]:
    report, estimate = reports[0], reports[0]["estimate"]
    gamma = estimate["gamma"]
    part = "the part that training held out" if report["part"] == "holdout" else "all of it"
    facts = {
        "Data": f"{describe_data(report)}, which is {part}.",
        "Trained on": _describe_training(reports),
        "Method": f"Values come from {METHODS[estimate['method']]}.",
        "Findings": " ".join(estimate["findings"]),
        "Hidden causes": estimate["condition"]
        or "The log records its own randomisation, or rbtool collected it, so nothing that it "
        "leaves out is taken to bias the verdict.",
        "Starts": not is_one_step and f"Values count from {describe_starts(estimate)}.",
        "Discount": "Each decision is valued by its own reward alone."
        if is_one_step
        else f"Gamma is {gamma}, so a value looks about {counted(round(1 / (1 - gamma)), 'step')} "
        "ahead, and later rewards count for little.",
        "Time limits": not is_one_step
        and "Where the log stops without terminating, the system is taken to run on.",
        "The future": "The system, its sensors and its disturbances are taken to stay as they were "
        "logged. The policy acts at every step, with no override or further delay, and no rate "
        "limit but its own.",
    }
    yield table("facts", [(name, fact) for name, fact in facts.items() if fact])


def _describe_training(reports: Sequence[Json]) -> str:
    sentences = {
        True: "{} trained on these steps, and may have fitted their noise.",
        False: "{} not trained on these steps.",
        None: "{} not trained on this very data, but may have met some of its steps elsewhere.",
    }
    found = []
    for state, sentence in sentences.items():
        ranks = [str(one.get("rank")) for one in reports if one["trained_on"] is state]
        if len(ranks) == len(reports):
            return sentence.format("The policy was" if len(ranks) == 1 else "The policies were")
        if ranks:
            who = f"Ranks {', '.join(ranks)} were" if ranks[1:] else f"Rank {ranks[0]} was"
            found.append(sentence.format(who))
    return " ".join(found)
