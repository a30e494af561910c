"""What decided the logged actions, and whether the log can show what they do.

That needs actions which were partly chance. A controller's own memory, such as an integrator, is
corrected for, since a simulator can read the same past. A cause that the log leaves out is not,
unless the log has the actions' propensities, or the plan to which their jitter was added.
"""

from collections.abc import Sequence

import numpy as np
import torch

from rbtool.analysis.checks.determinism import (
    CONTRADICTED_PLAN,
    DeterminedActions,
    are_parts_determined,
    settling_a_cause,
)
from rbtool.analysis.episodes import walk
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset
from rbtool.data.steps import PLANNED_ACTION
from rbtool.evaluation.judge.doubts import Doubt
from rbtool.evaluation.judge.model_based import ModelEstimator
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.models.policy import Policy

_SAMPLED_ROWS = 20_000
_LEAST_SURPRISE = 0.02
"""With less of their variance left to chance than this, actions follow from the past."""
_MOST_ECHO = 0.12

_DETERMINED = Doubt(
    "determined_actions",
    "The log's actions never vary for a given state, so it does not show what other actions "
    "would do. Log a period with a little random noise on the controller.",
)
_DETERMINED_BY_PAST = Doubt(
    "determined_actions",
    "The log's actions never vary for a given past: they follow from it, as under a PI controller "
    "or a thermostat. So the log does not show what other actions would do. Log a period with a "
    "little random noise on the controller.",
)


def trace_of_cause(datasets: Sequence[Dataset], summaries: Sequence[Summary]) -> Doubt | None:
    """Look for the trace of something outside the observation that drove the actions.

    This is the check of `inspect-buffer`. Give it all the data, as a held-out part shows less.
    """
    # The judge reads only the fields that all the datasets have.
    reads_plan = all(PLANNED_ACTION in summary.fields for summary in summaries)
    for dataset, summary in zip(datasets, summaries, strict=True):
        check = DeterminedActions(dataset, reads_plan=reads_plan)
        for chunk in walk(dataset):
            check.update(chunk)
        if problem := check.unobserved_cause(summary):
            source = f"{summary.source}: " if len(datasets) > 1 else ""
            return Doubt(problem.kind, source + problem.message)
    return None


def refutes_plan(trace: Doubt | None) -> bool:
    return trace is not None and trace.kind == CONTRADICTED_PLAN


def doubt_about_actions(
    steps: JudgedSteps,
    policy: Policy,
    trace: Doubt | None,
    model: ModelEstimator | None,
    is_randomised: bool,
) -> Doubt | None:
    """Return the reason, if there is one, why the log does not show what its actions do.

    Args:
        trace: What `trace_of_cause` found.
        model: The estimator, if it has learned the system and the logged controller.
        is_randomised: Whether it is known that nothing hidden drove the actions.
    """
    if model and model.controller.memory and not refutes_plan(trace):
        surprises = model.controller.surprises()
        # A thermostat needs one step of its past, and a PID controller two.
        by_past = (_are_determined(steps, policy, past=count) for count in (1, 2))
        if surprises.share < _LEAST_SURPRISE or any(by_past):
            return _DETERMINED_BY_PAST
    # A controller with a memory may pass for determined too, but that is the more exact cause.
    elif trace or _are_determined(steps, policy, past=0):
        return trace or _DETERMINED
    elif model and model.structure.memory:  # A weak cause hardly helps to predict the actions.
        surprises = model.controller.surprises()
    else:
        return None
    if is_randomised or surprises.echo <= _MOST_ECHO:
        return None
    places = zip(steps.action_names, steps.places, strict=True)
    name = next(name for name, at in places if at.start <= surprises.column < at.stop)
    advice = settling_a_cause(_are_choices(steps))
    return Doubt(
        "unobserved_cause",
        f"When '{name}' departs from what the observations and the past predict, it goes on doing "
        "so. So the actions answered something lasting that the log leaves out, such as a "
        "disturbance that an operator saw, and its effects can be mistaken for theirs. "
        f"{advice} Short episodes from different policies look the same. "
        "In that case, use one policy's episodes.",
    )


def _are_determined(steps: JudgedSteps, policy: Policy, *, past: int) -> bool:
    """Return whether actions are alike wherever the state is, and so many steps before it."""
    rows = steps.rows[steps.links.position[steps.rows] >= past]
    earlier = rows = np.random.default_rng(0).permutation(rows)[:_SAMPLED_ROWS]
    if not len(rows):
        return False
    states, actions, *_ = steps.choices(policy, rows)
    for _ in range(past):
        earlier = steps.links.previous[earlier]
        states = torch.cat([states, *steps.choices(policy, earlier)[:2]], dim=1)
    # A choice goes by the number of its option, and an amount by its scaled value.
    columns = [
        actions[:, place].argmax(dim=1).double()
        if part.options
        else actions[:, place.start].double()
        for part, place in zip(steps.parts, steps.places, strict=True)
    ]
    taken = torch.stack(columns, dim=1).numpy()
    return are_parts_determined(states.double().numpy(), taken, rows, _are_choices(steps))


def _are_choices(steps: JudgedSteps) -> list[bool]:
    return [bool(part.options) for part in steps.parts]
