"""System identification: learning a simulator from a log, with all that its schema says."""

import torch

from rbtool.data.spaces import leaf_spaces
from rbtool.data.steps import INPUTS
from rbtool.logs.categories import MOST_FLAGS
from rbtool.logs.causes import observed_inputs
from rbtool.logs.schema import Schema
from rbtool.models.bootstrap import Folds, OnUpdate
from rbtool.models.logged_steps import LoggedSteps
from rbtool.models.reward_formula import simulated_formula
from rbtool.models.signature import Signature
from rbtool.models.simulator import MOST_FEATURES, Simulator
from rbtool.wording import shown

_FEWEST_ROWS = 500


def why_no_simulator(steps: LoggedSteps, signature: Signature) -> str | None:
    """Return the reason why such a policy cannot be run in a simulator, if there is one."""
    if signature.is_masked:
        return "the policy takes action masks"
    too_many = sum(steps.measured.values()) > MOST_FEATURES
    widest = max(steps.categories, key=lambda one: len(one.labels), default=None)
    if widest and (too_many or len(widest.labels) > MOST_FLAGS):
        return (
            f"there are over {MOST_FEATURES} measurements, counting one for each of the "
            f"{len(widest.labels):,} labels of {shown(widest.name)}"
        )
    leaves = leaf_spaces(signature.observation_space).values()
    are_measured = len(steps.measured) - len(steps.unobserved) == len(leaves)
    if not are_measured or too_many:
        return f"the observations are not a vector of up to {MOST_FEATURES} measurements"
    if len(steps.rows) < _FEWEST_ROWS:
        return f"there are only {len(steps.rows)} transitions; a simulator needs {_FEWEST_ROWS}"
    return None


def learn_simulator(
    steps: LoggedSteps,
    schema: Schema,
    folds: Folds,
    generator: torch.Generator,
    updates: int,
    on_update: OnUpdate = lambda done, total: None,
) -> Simulator:
    """Return a simulator that keeps to the schema's reward formula, inputs and effects."""
    names = steps.measurement_names
    moved = {name for names in (schema.effects or {}).values() for name in names}
    moved.update(names[len(steps.system_names) :])  # A plan answers the state.
    return Simulator.of(
        steps.as_system(simulated_formula(schema.reward, steps)),
        folds,
        generator,
        updates=updates,
        inputs=stated_inputs(schema, steps),
        influenced=[column for column, name in enumerate(names) if name in moved],
        on_update=on_update,
    )


def stated_inputs(schema: Schema, steps: LoggedSteps) -> list[int]:
    """Return the columns of the measurements that the schema names as inputs, and the clock's."""
    keys = [key for key, width in steps.measured.items() for _ in range(width)]
    unobserved = [column for column, key in enumerate(keys) if key[:1] == INPUTS]
    named = observed_inputs(schema.inputs, steps.source_names[: len(steps.system_names)])
    return sorted({*named, *unobserved, *steps.clock_columns})
