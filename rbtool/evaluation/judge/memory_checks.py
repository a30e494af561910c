"""Whether a method without a simulator reads as much of the past as the system remembers.

Such a method sees a step as the policy does, and so reads no more than the policy's history.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rbtool.evaluation.judge.doubts import Doubt
from rbtool.evaluation.judge.steps import RESAMPLES, JudgedSteps
from rbtool.models.bootstrap import Scaling
from rbtool.models.policy import Policy
from rbtool.models.structure import HeldOutErrors, choose_memory
from rbtool.models.system import Memory, SystemSteps
from rbtool.wording import argument

_TESTED_ROWS = 32_000


def memory_of_table(steps: JudgedSteps) -> Memory:
    """Return the memory that predicts what a table of few measurements misses, if any does."""
    system = steps.as_system(None)
    rows = system.continues.nonzero()[:, 0]
    outcomes = torch.column_stack([system.changes, Scaling.of(steps.reward)(system.reward)])[rows]
    cell = torch.cat([system.state, system.action], 1)[rows].unique(dim=0, return_inverse=True)[1]
    means = torch.stack([cell.bincount(one) for one in outcomes.T], 1) / cell.bincount()[:, None]
    return _memory_in(outcomes - means[cell], rows, torch.ones(len(system), 1), system, steps)


def forgetful_method(
    steps: JudgedSteps, policy: Policy, memory: Memory, inputs: Sequence[int]
) -> Doubt | None:
    """Doubt a policy whose history is shorter than the memory, or leaves some of it unread.

    Args:
        inputs: The measurements that are outside inputs, whose own past is no memory.
    """
    if not memory:
        return None
    if (policy.history or 0) < memory.lags and not policy.signature.recall.memory_size:
        return _needs_memory()
    # A memory often has averages just in case, so test what the past adds to the policy's view.
    system, seen = steps.as_system(None), steps.choices(policy, steps.sequence)
    present = torch.cat([torch.ones(len(system), 1), seen.state, seen.logged], dim=1)
    columns = [one for one in range(system.state.shape[1]) if one not in inputs]
    outcomes = torch.column_stack(
        [system.changes[:, columns], Scaling.of(steps.reward)(system.reward)]
    )
    rows = system.continues.nonzero()[:, 0]
    rows = rows[:: 1 + len(rows) // _TESTED_ROWS]
    return _needs_memory() if _memory_in(outcomes[rows], rows, present, system, steps) else None


def _needs_memory() -> Doubt:
    return Doubt(
        "needs_memory",
        "This system's next step depends on its past, as with dead time or a slow disturbance, and "
        "this method reads only the policy's `agent.history`, which does not cover that. "
        f"Use {argument('method', 'model')}.",
    )


def _memory_in(
    outcomes: Tensor, rows: Tensor, present: Tensor, system: SystemSteps, steps: JudgedSteps
) -> Memory:
    """Return the memory that predicts the outcomes at these rows, beyond what `present` does."""
    member = torch.from_numpy(steps.block[steps.sequence])[rows] % RESAMPLES
    unexplained = HeldOutErrors(rows, member, outcomes.float(), torch.zeros(()))
    return choose_memory(system, present, unexplained)
