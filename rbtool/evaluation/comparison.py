"""Comparing runs: which of them are seeds of one agent on one task, and how the agents score.

A task is an environment, with the training data if the runs used several datasets there. A group is
the runs of one agent on one task, which differ only by seed. `Comparison` comes first. The
functions after it find the groups, the tasks and the agents.
"""

import json
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np

from rbtool.data.given import is_stand_in, short_name
from rbtool.data.metadata import EnvRecipe
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.evaluation.statistics import (
    interquartile_mean,
    mean_interval,
    normalized,
    probability_of_improvement,
)
from rbtool.wording import listed

logger = logging.getLogger(__name__)

Json: TypeAlias = dict[str, Any]

_NEVER_TUNED = ("mode", "checkpoint", "stopped_at", "variant")
"""Runs that differ in one of these are different agents, even on different tasks."""
_FOLLOW_FROM_THE_TASK = ("env", "data", "schema", "allow_pickle")


@dataclass(frozen=True)
class ScoredRun:
    """What a comparison needs to know of one run."""

    report: Mapping[str, Any]
    """What `evaluate` has found."""
    config: Mapping[str, Any]
    """All that it must share with another run to count as another seed of it."""
    seed: int | None
    agent_class: str
    fingerprints: tuple[str, ...] = ()
    """Those of its training data."""
    metrics: Sequence[Mapping[str, str]] = ()
    """The rows that it logged, if it was trained in the environment that has scored it."""


@dataclass(eq=False)
class ComparedTask:
    env: EnvRecipe | None
    """None if the runs were only judged on data."""
    reference: Sequence[float] | None
    """The returns that normalise to 0 and to 100."""
    name: str

    @property
    def measure(self) -> str:
        """What a run's score on this task is."""
        if self.env is None:
            return "estimate"
        return "normalized_return" if self.reference else "return"

    def scaled(self, returns: Array) -> Array:
        return normalized(returns, self.reference) if self.reference else returns


@dataclass(eq=False)
class Group:
    """Runs that differ only by seed."""

    runs: list[ScoredRun]
    config: Json
    """Their config, with dotted keys."""
    settings: Json
    """The part of it that sets them apart from the other groups."""
    task: ComparedTask = field(init=False)
    agent: str = field(init=False)

    @property
    def reports(self) -> list[Mapping[str, Any]]:
        return [run.report for run in self.runs]

    def scores(self) -> Array:
        """Return each run's score, by the task's measure."""
        if self.task.env is None:
            return np.array([report["estimate"]["value"] for report in self.reports])
        return self.task.scaled(np.array([report["return"]["mean"] for report in self.reports]))


class Comparison:
    """Scored runs, arranged by agent and by task."""

    def __init__(self, runs: Sequence[ScoredRun]) -> None:
        for report in (run.report for run in runs):
            if "return" in report and not report["return"]:
                raise InputError(
                    f"A return of {report['run']} is NaN or infinite. Check the environment."
                )
        self.groups = _find_groups(runs)
        self.tasks = _assign_tasks(self.groups)
        self.agents = _assign_agents(self.groups)
        """The settings that tell each agent from the others of its class, by its name."""
        self._scores: dict[str, dict[ComparedTask, Array]] = {name: {} for name in self.agents}
        for group in self.groups:
            self._scores[group.agent][group.task] = group.scores()

    def to_json(self) -> Json:
        """Return the figures, under the keys that docs/commands.md describes."""
        pooled = _tasks_on_one_scale(self.tasks)
        return {
            "groups": [_describe_group(group) for group in self.groups],
            "tasks": [
                {"name": task.name, "measure": task.measure, "pooled": task in pooled}
                for task in self.tasks
            ],
            "agents": [self._describe_agent(name, pooled) for name in self.agents],
            "improvements": list(self._improvements()),
        }

    def _describe_agent(self, name: str, pooled: Sequence[ComparedTask]) -> Json:
        scores = self._scores[name]
        if missing := [task.name for task in pooled if task not in scores]:
            logger.warning(
                f"{name} has no run on {listed(missing)}, so it gets no score over all tasks."
            )
        has_all = pooled and not missing
        return {
            "name": name,
            "settings": self.agents[name],
            "iqm": interquartile_mean([scores[task] for task in pooled]) if has_all else None,
        }

    def _improvements(self) -> Iterator[Json]:
        """Compare each two agents on the tasks that both have, with the likelier winner first."""
        for pair in combinations(self.agents, 2):
            first, second = (self._scores[name] for name in pair)
            shared = [task for task in self.tasks if task in first and task in second]
            if not shared:
                continue
            own, rival = ([scores[task] for task in shared] for scores in (first, second))
            chance = probability_of_improvement(own, rival)
            if chance["value"] < 0.5:
                pair, chance = pair[::-1], probability_of_improvement(rival, own)
            tasks = [task.name for task in shared]
            yield {"agent": pair[0], "over": pair[1], "tasks": tasks, **chance}


def _describe_group(group: Group) -> Json:
    reports = group.reports
    described = {
        "settings": group.settings,
        "runs": [report["run"] for report in reports],
        "agent": group.agent,
        "task": group.task.name,
    }
    estimates = [report["estimate"]["value"] for report in reports if "estimate" in report]
    if group.task.env is None:
        described |= {"measure": "estimate", **mean_interval(estimates)}
    else:
        returns = [report["return"]["mean"] for report in reports]
        described |= {"measure": "return", **mean_interval(returns)}
        if group.task.reference:
            described["normalized"] = mean_interval(group.scores().tolist())
        if estimates:
            described["estimate"] = mean_interval(estimates)
    if all("success_rate" in report for report in reports):
        rate = mean_interval([report["success_rate"] for report in reports])
        if rate["low"] is not None:
            rate |= {"low": max(rate["low"], 0.0), "high": min(rate["high"], 1.0)}
        described["success_rate"] = rate
    return described | {"iqm": interquartile_mean([group.scores()])}


# Groups


def _find_groups(runs: Sequence[ScoredRun]) -> list[Group]:
    configs = []
    spellings: dict[tuple[str, ...], Any] = {}
    for run in runs:
        config = dict(_flattened(run.config))
        if run.fingerprints and config.get("data"):  # One dataset may lie at several paths.
            config["data"] = spellings.setdefault(run.fingerprints, config["data"])
        configs.append(config)
    _number_variants(runs, configs)

    groups = []
    for settings, members in group_by_config(configs):
        own = [runs[position] for position in members]
        if len({run.seed for run in own}) < len(own):
            names = ", ".join(run.report["run"] for run in own)
            logger.warning(f"Some of {names} have the same seed, so their interval is too narrow.")
        groups.append(Group(own, configs[members[0]], settings))
    _warn_of_split_seeds(groups)
    return groups


def _warn_of_split_seeds(groups: Sequence[Group]) -> None:
    """Point out lone runs that would be seeds of one agent, but for their objects' digests."""
    lone = [group for group in groups if len(group.runs) == 1]
    configs = [
        {key: value for key, value in group.config.items() if not key.startswith("digest.")}
        for group in lone
    ]
    for _, members in group_by_config(configs):
        runs = [lone[position].runs[0] for position in members]
        if 1 < len(runs) == len({run.seed for run in runs}):
            logger.warning(
                f"{listed([run.report['run'] for run in runs])} were given Python objects that "
                "hold different values, so they do not count as seeds of one agent. If only chance "
                "made those values, make them inside a class or a function that you pass."
            )


def _number_variants(runs: Sequence[ScoredRun], configs: Sequence[Json]) -> None:
    """Keep apart the runs whose objects differ in a way that their digests leave out.

    A repeated seed gives those away, as with a pretrained encoder and an untrained one.
    """
    repeats = Counter[tuple[str, int | None]]()
    for run, config in zip(runs, configs, strict=True):
        if objects := [short_name(value) for value in config.values() if is_stand_in(value)]:
            repeats[key := (_as_text(config), run.seed)] += 1
            if repeats[key] > 1:
                config["variant"] = repeats[key]
                logger.warning(
                    f"{run.report['run']} has the seed and the settings of an earlier run, so its "
                    f"{listed(objects)} may be another of that name. It counts as variant="
                    f"{repeats[key]}."
                )


def group_by_config(configs: Sequence[Mapping[str, Any]]) -> list[tuple[Json, list[int]]]:
    """Return each group of equal configs, as the keys that set it apart and its positions."""
    flat = [dict(_flattened(one)) for one in configs]
    groups: dict[str, list[int]] = {}
    for position, config in enumerate(flat):
        given = {key: value for key, value in config.items() if value is not None}
        groups.setdefault(_as_text(given), []).append(position)
    keys = dict.fromkeys(key for config in flat for key in config)
    varied = [key for key in keys if any(one.get(key) != flat[0].get(key) for one in flat)]
    varied_targets = [key for key in varied if key.endswith("._target_")]

    def sets_apart(own: Mapping[str, Any], key: str) -> bool:
        """Compare a class's option only within that class, since another has other options."""
        targets = [one for one in varied_targets if key.startswith(one.removesuffix("_target_"))]
        peers = [one for one in flat if all(one.get(name) == own.get(name) for name in targets)]
        return key in targets or any(one.get(key) != own.get(key) for one in peers)

    labelled = []
    for members in groups.values():
        own = flat[members[0]]
        labelled.append(({key: own.get(key) for key in varied if sets_apart(own, key)}, members))
    return labelled


def _flattened(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _as_text(value: Any) -> str:
    """Return a form of a config's value that can be hashed and compared."""
    return json.dumps(value, sort_keys=True, default=str)


# Tasks


def _assign_tasks(groups: Sequence[Group]) -> list[ComparedTask]:
    """Give each group its task, and return the tasks."""
    if "return" not in groups[0].reports[0]:
        judged_on = str(groups[0].reports[0]["data"])
        task = ComparedTask(None, None, PurePath(judged_on).name or judged_on)
        for group in groups:
            group.task = task
        return [task]

    by_env: list[tuple[EnvRecipe, list[Group]]] = []
    for group in groups:
        recipe = EnvRecipe.from_json(group.reports[0]["env"])
        if not any(recipe.is_same_task(env) for env, _ in by_env):
            by_env.append((recipe, []))
        next(own for env, own in by_env if recipe.is_same_task(env)).append(group)
    tasks = [task for env, own in by_env for task in _assign_tasks_in(env, own)]
    for task, name in zip(tasks, _distinct([task.name for task in tasks]), strict=True):
        task.name = name
    return tasks


def _assign_tasks_in(env: EnvRecipe, groups: Sequence[Group]) -> list[ComparedTask]:
    """Make a task for each dataset of an environment. With only one, online runs share its task."""
    reference = _common_reference(env, groups)
    datasets = [_data_paths(group) for group in groups]
    has_several = len({paths for paths in datasets if paths}) > 1
    short = _short_paths({path for paths in datasets for path in paths})
    tasks: dict[tuple[str, ...], ComparedTask] = {}
    for group, paths in zip(groups, datasets, strict=True):
        data = " + ".join(short[path] for path in paths) or "no data"
        task = ComparedTask(env, reference, f"{env}, {data}" if has_several else str(env))
        group.task = tasks.setdefault(paths if has_several else (), task)
    return list(tasks.values())


def _data_paths(group: Group) -> tuple[str, ...]:
    data = group.config.get("data")
    return tuple(str(one) for one in (data if isinstance(data, list) else [data]) if one)


def _short_paths(paths: Collection[str]) -> dict[str, str]:
    """Name each path by as few of its last parts as tell all of them apart."""
    parts = {path: PurePath(path).parts for path in paths}
    for kept in range(1, max(map(len, parts.values()), default=0)):
        short = {path: "/".join(own[-kept:]) for path, own in parts.items()}
        if len(set(short.values())) == len(paths):
            return short
    return {path: path for path in paths}


def _common_reference(env: EnvRecipe, groups: Sequence[Group]) -> Sequence[float] | None:
    """Return the reference scores that any of an environment's runs have, unless they disagree."""
    reports = [report for group in groups for report in group.reports]
    known = {tuple(one["reference_scores"]) for one in reports if "reference_scores" in one}
    if len(known) > 1:
        logger.warning(
            f"The runs have different reference scores for {env}, so they are compared by their "
            "plain returns."
        )
    return known.pop() if len(known) == 1 else None


def _tasks_on_one_scale(tasks: Sequence[ComparedTask]) -> list[ComparedTask]:
    """Return the tasks whose scores can be pooled: one environment's, or the normalised ones."""
    if all(task.env is tasks[0].env for task in tasks):
        return list(tasks)
    if unscaled := list(dict.fromkeys(str(task.env) for task in tasks if not task.reference)):
        logger.warning(
            f"No score over all tasks includes {listed(unscaled)}, since returns without reference "
            "scores share no scale. To give some, train with env.ref_min_score and "
            "env.ref_max_score."
        )
    scaled = [task for task in tasks if task.reference]
    return scaled if len(scaled) > 1 else []


# Agents


def _assign_agents(groups: Sequence[Group]) -> dict[str, Json]:
    """Give each group its agent's name, and return each agent's settings by that name."""
    by_class: dict[str, list[Group]] = {}
    for group in groups:
        by_class.setdefault(group.runs[0].agent_class, []).append(group)
    short_names = Counter(short_name(path) for path in by_class)

    agents: list[tuple[str, Json, list[Group]]] = []
    for path, own in by_class.items():
        short, keys = short_name(path), _telling_keys(own)
        for members in _split_by(keys, own):
            settings = {key: members[0].config.get(key) for key in keys}
            name = _label(short if short_names[short] == 1 else path, settings)
            agents.append((name, settings, members))

    settings_by_name = {}
    names = _distinct([name for name, _, _ in agents])
    for name, (_, settings, members) in zip(names, agents, strict=True):
        settings_by_name[name] = settings
        _note_tuning(name, members)
        for group in members:
            group.agent = name
    return settings_by_name


def _telling_keys(groups: Sequence[Group]) -> list[str]:
    """Return just enough keys to tell apart the groups of one class that share a task.

    A key that changes only from task to task is not among them, since it is tuned for each.
    """

    def told_apart(keys: Sequence[str]) -> int:
        return sum(len({group.task for group in part}) for part in _split_by(keys, groups))

    varied = _varied_keys(groups)
    telling = [key for key in _NEVER_TUNED if key in varied]
    varied.sort(key=lambda key: (not key.endswith("._target_"), not key.startswith("agent.")))
    for key in varied:
        if told_apart([*telling, key]) > told_apart(telling):
            telling.append(key)
    return telling


def _varied_keys(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.config)
    return [key for key in keys if len(_split_by([key], groups)) > 1]


def _split_by(keys: Sequence[str], groups: Iterable[Group]) -> list[list[Group]]:
    parts: dict[str, list[Group]] = {}
    for group in groups:
        parts.setdefault(_as_text([group.config.get(key) for key in keys]), []).append(group)
    return list(parts.values())


def _label(class_name: str, settings: Mapping[str, Any]) -> str:
    words = [class_name]
    for key, value in settings.items():
        if value is not None:
            name = key.removeprefix("agent.").removesuffix("._target_")
            words.append(f"{name}={str(value).removeprefix('rbtool.')}")
    return " ".join(words)


def _note_tuning(name: str, groups: Sequence[Group]) -> None:
    keys = _varied_keys(groups)
    if tuned := [key for key in keys if set(key.split(".")).isdisjoint(_FOLLOW_FROM_THE_TASK)]:
        logger.info(f"{name} counts as one agent, although its {listed(tuned)} differs by task.")


def _distinct(names: Sequence[str]) -> list[str]:
    """Number the names that occur more than once."""
    return [
        f"{name} #{names[:position].count(name) + 1}" if names.count(name) > 1 else name
        for position, name in enumerate(names)
    ]
