"""How long a history the policies of `agent=auto` need, by what the log shows of its system."""

from dataclasses import replace

import torch
from torch.nn.functional import pad

from rbtool.evaluation.judge.doubly_robust import prefers_doubly_robust
from rbtool.evaluation.judge.memory_checks import memory_of_table
from rbtool.evaluation.judge.steps import RESAMPLES, JudgedSteps
from rbtool.logs.schema import Schema
from rbtool.models.identification import learn_simulator, why_no_simulator
from rbtool.models.policy import Policy
from rbtool.models.simulator import STAGES, Simulator
from rbtool.models.system import Memory

_SHORT_MEMORIES = (Memory(1), Memory(2), Memory(4))
_NOISE_FREE, _AS_GOOD = 0.01, 0.001
"""These are squared errors, as shares of a change's variance."""


def needed_history(steps: JudgedSteps, policy: Policy, schema: Schema) -> int | None:
    """Return the history that covers the system's memory, or None if the log shows none.

    It has the present step, and the earlier ones that help a model to predict the next. Each
    running average that helps too adds one more step.

    Args:
        policy: One without a history. Only what it takes and gives matters.
    """
    if steps.is_one_step or why_no_simulator(steps, policy.signature):
        return None
    if prefers_doubly_robust(steps, [policy]):
        memory = memory_of_table(steps)
    else:
        memory = _shortest_memory(steps, schema)
    return 1 + len(memory) if memory else None


def _shortest_memory(steps: JudgedSteps, schema: Schema) -> Memory:
    """Return a simulator's memory, or a shorter one that predicts the system as well.

    A simulator loses little by remembering too much, but a policy then learns far more slowly.
    """
    generator = torch.Generator().manual_seed(steps.seed)
    folds = steps.folds(RESAMPLES, generator)
    full = learn_simulator(steps, schema, folds, generator, STAGES[0])
    found = full.structure
    # Under noise, earlier steps also help to average it out.
    if not found.memory or (least := _errors(full))[:-1].max() > _NOISE_FREE:
        return found.memory
    for memory in (one for one in _SHORT_MEMORIES if len(one) < len(found.memory)):
        short = Simulator(full.steps, replace(found, memory=memory), folds, generator)
        short.learn(STAGES[0])
        if (_errors(short) <= least + _AS_GOOD).all():
            return memory
    return found.memory


def _errors(simulator: Simulator) -> torch.Tensor:
    """Return the mean squared error of each column that it predicts, and then of the reward."""
    errors = simulator.held_out_errors().errors.square().mean(dim=0)
    errors[list(simulator.structure.inputs)] = 0
    # A reward that is predicted exactly has no column.
    return pad(errors, (0, simulator.steps.state.shape[1] + 1 - len(errors)))
