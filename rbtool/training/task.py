"""Working out the task: the spaces, scaling, masks and names that an agent is built for.

They come from up to three places, which must agree: the data, the environment, and an earlier run
whose agent this one starts from.
"""

import copy
import logging
import math
from dataclasses import replace
from itertools import compress, islice
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rbtool.analysis.checks.actions import describe_unseen, max_changes
from rbtool.analysis.episodes import Lookback, walk
from rbtool.analysis.sample import MOST_VALUES
from rbtool.analysis.summary import Summary, infer_action_space, infer_observation_space
from rbtool.data.action_parts import action_parts
from rbtool.data.history import History
from rbtool.data.metadata import Metadata, ObservationLabels
from rbtool.data.spaces import Space, describe_space, leaf_spaces, value_bounds
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    NEXT_OBSERVATION,
    OBSERVATION,
    TIMESTAMP,
    Key,
    dotted,
)
from rbtool.data.strays import RARE_SHARE, UsualCells
from rbtool.envs.compatibility import describe_mismatch
from rbtool.envs.gymnasium_envs import Env
from rbtool.errors import InputError
from rbtool.logs.categories import categories_of
from rbtool.logs.schema import Schema
from rbtool.models.change_limit import MaxChange
from rbtool.models.encoder import ObservationStats, is_image
from rbtool.models.one_hot import CategoryCodes
from rbtool.models.run_facts import LoggedRange, RunFacts
from rbtool.models.signature import Precision, Task
from rbtool.training.checkpoint import Checkpoint
from rbtool.training.data import TrainingData

logger = logging.getLogger(__name__)

_TIMED_CHUNKS = 4


def find_task(
    data: TrainingData | None,
    env: Env | None,
    earlier: Checkpoint | None,
    *,
    device: torch.device,
    precision: Precision,
    seed: int,
    needs_rewards: bool = True,
    collects_masks: bool = False,
    from_scratch: bool = False,
    schema: Schema | None = None,
) -> Task:
    """Return the task, before any frame stack. There must be data or an environment.

    Args:
        collects_masks: Whether a run without data stores the masks in its environment's info.
    """
    observations, actions = _agreed_spaces(data, env, earlier)
    if data is None:
        takes_mask = collects_masks and isinstance(actions, spaces.Discrete)
    else:
        takes_mask = has_masks(data.summary, actions, needs_rewards)
    if earlier is not None:
        if data is not None and takes_mask != earlier.facts["takes_mask"]:
            raise InputError(
                f"Only one of {data.summary.source} and {earlier.path.parent} has action masks. "
                "Use data of the same kind."
            )
        takes_mask = earlier.facts["takes_mask"]
    names = data.summary.metadata.action_names if data else None
    names = [part.name for part in action_parts(actions, names, None)] if schema else []
    max_change: MaxChange | None = max_changes(schema, names, len(names)) if schema else None
    if earlier and (kept := earlier.facts.get("max_change")):
        # A limit is never lifted just because a later run's schema leaves it out.
        max_change = [new or old for new, old in zip(max_change or kept, kept, strict=True)]
    shapes = {key: leaf.shape or () for key, leaf in leaf_spaces(observations).items()}
    return Task(
        observation_space=observations,
        action_space=actions,
        observation_stats={
            key: (cells.mean.reshape(shapes[key]), cells.std.reshape(shapes[key]))
            for key, cells in usual_observations(data, observations).items()
        },
        device=device,
        precision=precision,
        seed=seed,
        takes_mask=takes_mask,
        return_range=data.return_range if data else None,
        from_scratch=from_scratch,
        datasets=data.datasets if data else (),
        schema=schema or Schema(),
        max_change=max_change,
        categories=_category_codes(find_names(data, earlier), observations),
    )


def _category_codes(names: Metadata, space: Space) -> CategoryCodes | None:
    if not (codes := {one.place: one.codes.tolist() for one in categories_of(names)}):
        return None
    width = len(names.observation_names or ())
    if not isinstance(space, spaces.Box) or space.shape != (width,):
        raise InputError(
            f"The data's categories are columns of a vector, and the observation space is "
            f"{describe_space(space)}. Pass env=none."
        )
    return [codes.get(place) for place in range(width)]


def find_unseen_labels(
    names: Metadata, data: TrainingData | None, earlier: Checkpoint | None
) -> ObservationLabels | None:
    """Return the labels that neither the trained-on steps nor an earlier run has seen."""
    inherited = (earlier.facts.get("unseen_labels") or {}) if earlier else None
    if data is None:
        return inherited or None
    counts = data.trained_summary.label_counts
    unseen = {
        one.name: list(compress(one.labels, counts[one.name] == 0)) for one in categories_of(names)
    }
    if inherited is not None:
        unseen = {
            n: [one for one in own if one in inherited.get(n, ())] for n, own in unseen.items()
        }
    return {name: labels for name, labels in unseen.items() if labels} or None


def usual_observations(data: TrainingData | None, space: Space) -> dict[Key, UsualCells]:
    """Return the figures of each Box of the trained-on observations, without stray cells."""
    if data is None:
        return {}
    boxes = (key for key, leaf in leaf_spaces(space).items() if isinstance(leaf, spaces.Box))
    return {key: data.trained_summary.usual_cells(OBSERVATION + key) for key in boxes}


def data_facts(data: TrainingData | None, earlier: Checkpoint | None, space: Space) -> RunFacts:
    """Return what a policy records of its data. Without any, it keeps an earlier agent's ranges."""
    names = find_names(data, earlier)
    returns: Any = data.summary.episodes.finished_returns() if data else None
    inherited: RunFacts = earlier.facts if earlier else {}
    return {
        "data_return": returns,
        "holdout": data.holdout if data else None,
        "observation_names": names.observation_names,
        "observation_labels": names.observation_labels,
        "unseen_labels": find_unseen_labels(names, data, earlier),
        "clock": names.clock,
        "action_names": names.action_names,
        "action_labels": names.action_labels,
        "logged_ranges": logged_ranges(data, space) if data else inherited.get("logged_ranges"),
        "sample_period": sample_period(data) if data else inherited.get("sample_period"),
        "fingerprints": data.fingerprints if data else [],
    }


def logged_ranges(data: TrainingData, space: Space) -> dict[str, LoggedRange]:
    """Return what the trained-on steps cover of each leaf of the observation but the images."""
    summary, ranges = data.trained_summary, {}
    for key, leaf in leaf_spaces(space, OBSERVATION).items():
        field = summary.fields[key]
        if field.numeric and field.low.size <= MOST_VALUES and not is_image(leaf):
            cells = summary.usual_cells(key) if isinstance(leaf, spaces.Box) else field
            found = LoggedRange(
                low=np.ravel(cells.low).tolist(), high=np.ravel(cells.high).tolist()
            )
            if isinstance(leaf, spaces.Discrete) and field.distinct:
                found["values"] = sorted(field.distinct)
            ranges[dotted(key)] = found
    return ranges


def sample_period(data: TrainingData) -> float | None:
    """Return the median of the seconds between steps at the start of the data, if it is timed."""
    if TIMESTAMP not in data.summary.fields:
        return None
    pauses = [np.zeros(0)]
    for dataset in data.datasets:
        earlier = Lookback()
        for chunk in islice(walk(dataset), _TIMED_CHUNKS):
            if chunk.links and (times := chunk.timestamps()) is not None:
                pauses.append(times - earlier.previous(chunk.links, times))
    found = np.concatenate(pauses)
    found = found[np.isfinite(found) & (found > 0)]
    # The difference of two dates carries their rounding.
    return float(f"{np.median(found):.6g}") if len(found) else None


def with_frame_stack(task: Task, frames: int | None) -> Task:
    """Return the task of an agent that sees so many of the latest observations at once."""
    if frames is None:
        return task
    return replace(
        task,
        observation_space=batch_space(task.observation_space, frames),
        observation_stats=stacked_stats(task.observation_stats, frames),
        categories=task.categories and list(task.categories) * frames,
    )


def stacked_stats(stats: ObservationStats, frames: int | None) -> ObservationStats:
    """Repeat the statistics of single observations for each frame of a stack."""
    if frames is None:
        return stats
    stack = History(frames).start
    return {key: (stack(mean[None])[0], stack(std[None])[0]) for key, (mean, std) in stats.items()}


def find_names(data: TrainingData | None, earlier: Checkpoint | None) -> Metadata:
    """Return the names of columns and actions. An earlier agent's weights hold only for its own."""
    own = data.summary.metadata if data else Metadata()
    inherited = Metadata.of_names(earlier.facts if earlier else {})
    if data and earlier and (differing := own.other_names_than(inherited)):
        raise InputError(
            f"{data.summary.source} has other {differing} than {earlier.path.parent} was trained "
            "on. Give a schema that lists the earlier ones."
        )
    given = {kind: names for kind, names in own.names().items() if names}
    return Metadata.of_names(inherited.names() | given | {"clock": own.clock or inherited.clock})


def has_masks(summary: Summary, actions: Space, needs_successors: bool) -> bool:
    """Return whether the steps say, beside their observations, which actions were allowed."""
    if ACTION_MASK not in summary.fields or not isinstance(actions, spaces.Discrete):
        return False
    for key in [ACTION_MASK, ("next", *ACTION_MASK)] if needs_successors else [ACTION_MASK]:
        if key not in summary.fields or summary.fields[key].shape != (actions.n,):
            raise InputError(
                f"{summary.source} has action masks, so it needs {actions.n} flags a step in "
                f"'{dotted(key)}'. Correct that field, or drop 'action_mask'."
            )
    return True


def _agreed_spaces(
    data: TrainingData | None, env: Env | None, earlier: Checkpoint | None
) -> tuple[Space, Space]:
    if earlier is None:
        if data is not None:
            return find_spaces(data.summary, env)
        assert env is not None
        return env.observation_space, env.action_space
    # An earlier agent's weights mean something only with the bounds that they were trained in.
    own, run = earlier.problem, earlier.path.parent
    if env is not None and (mismatch := describe_mismatch(own, env)):
        raise InputError(
            f"{run} does not fit this environment: {mismatch}. Pass its env, or env=auto."
        )
    if data is not None:
        metadata = Metadata(own.observation_space, own.action_space)
        find_spaces(replace(data.summary, metadata=metadata), None, owner=f"the agent of {run}")
    assert own.observation_space is not None and own.action_space is not None
    return own.observation_space, own.action_space


def find_spaces(
    summary: Summary, env: Env | None, owner: str = "the spaces it records"
) -> tuple[Space, Space]:
    """Return the data's observation and action spaces, and refuse data that does not fit them.

    They are the environment's, or else the recorded ones, or else inferred from the values.

    Args:
        owner: What to call the recorded spaces in a refusal.
    """
    recorded = summary.metadata
    for key in summary.fields_under(ACTION):
        summary = _without_stray_actions(summary, ACTION + key, env)
    if env is None:
        observations, actions = recorded.observation_space, recorded.action_space
        if observations is None:
            observations = infer_observation_space(summary)
        if actions is None:
            actions = infer_action_space(summary)
            logger.warning(
                f"{summary.source} records no action space, so {describe_space(actions)} was "
                "inferred from its actions. Pass env=... to use an environment's own, or give "
                "the bounds in a schema."
            )
    else:
        owner = env.spec.id if env.spec else "the environment"
        observations, actions = env.observation_space, env.action_space
    misfit = (
        (env and describe_mismatch(recorded, env))
        or _describe_misfit(summary, OBSERVATION, observations)
        or _describe_misfit(summary, NEXT_OBSERVATION, observations)
        or _describe_misfit(summary, ACTION, actions)
    )
    if misfit:
        fix = "Pick the env that made the data, or env=none."
        fix = fix if env else "Correct the data, or pass the schema that reads it rightly."
        raise InputError(f"{summary.source} does not fit {owner}: {misfit}. {fix}")
    if unseen := describe_unseen(summary, actions):
        logger.warning(f"{summary.source}: {unseen}")
    return observations, actions


def _without_stray_actions(summary: Summary, key: Key, env: Env | None) -> Summary:
    """Keep rare stray actions out of the inferred bounds, to which training then clips them.

    Frequent ones may as well be real, and discrete ones cannot be clipped, so those are refused.
    """
    kinds = {(problem.kind, problem.field): problem for problem in summary.problems}
    if (stray := kinds.get(("stray_values", dotted(key)))) is None:
        return summary
    usual, field = summary.usual_cells(key), copy.copy(summary.fields[key])
    sample = summary.sample.steps[key]
    is_rare = usual.are_stray(sample).sum(axis=0).max() <= max(1, RARE_SHARE * len(sample))
    if is_rare and not field.whole:
        field.low, field.high = usual.low.reshape(field.shape), usual.high.reshape(field.shape)
        return replace(summary, fields=summary.fields | {key: field})
    if env is None and summary.metadata.action_space is None:
        raise InputError(
            f"{summary.source} records no action space, and none can be inferred. {stray.message} "
            "If they are real actions, give their bounds or labels in the schema."
        )
    return summary


def _describe_misfit(summary: Summary, root: Key, space: Space) -> str | None:
    """Say how the fields under `root` fail to fit a space, or return None if they fit."""
    fields, leaves = summary.fields_under(root), leaf_spaces(space)
    if root == NEXT_OBSERVATION and not fields:
        return None
    if fields.keys() != leaves.keys():
        names = ", ".join(f"'{dotted(root + key)}'" for key in fields)
        return f"it has {names}, and the space is {describe_space(space)}"
    for key, leaf in leaves.items():
        field, name = fields[key], f"'{dotted(root + key)}'"
        if leaf.shape is None:
            continue
        one_value = math.prod(field.shape) == math.prod(leaf.shape) == 1
        if not field.numeric or not (field.shape == leaf.shape or one_value):
            found = f"{field.dtype} of shape {list(field.shape)}"
            return f"its {name} is {found}, and the space is {describe_space(leaf)}"
        # Environments often exceed their own bounds on observations, which nothing relies on.
        if isinstance(leaf, spaces.Box) and root != ACTION:
            continue
        if not isinstance(leaf, spaces.Box) and not field.whole:
            return f"its {name} holds fractions, and the space is {describe_space(leaf)}"
        low, high = value_bounds(leaf)
        if np.any(field.low < low) or np.any(field.high > high):
            found = f"its {name} runs from {field.low.min():.4g} to {field.high.max():.4g}"
            if not isinstance(leaf, spaces.Box) or summary.metadata.action_space is None:
                return f"{found}, outside {describe_space(leaf)}"
            logger.warning(f"In {summary.source}, {found}: training clips it to its space.")
    return None
