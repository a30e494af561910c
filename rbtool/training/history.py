"""How long a history the policies of `agent=auto` need, by what the log shows of its system."""

import torch

from rbtool.evaluation.judge.doubly_robust import prefers_doubly_robust
from rbtool.evaluation.judge.memory_checks import memory_of_table
from rbtool.evaluation.judge.steps import RESAMPLES, JudgedSteps
from rbtool.logs.schema import Schema
from rbtool.models.bootstrap import Folds
from rbtool.models.identification import learn_simulator, why_no_simulator
from rbtool.models.policy import Policy
from rbtool.models.simulator import STAGES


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
        generator = torch.Generator().manual_seed(steps.seed)
        folds = Folds.draw(torch.from_numpy(steps.block[steps.sequence]), RESAMPLES, generator)
        memory = learn_simulator(steps, schema, folds, generator, STAGES[0]).structure.memory
    return 1 + len(memory) if memory else None
