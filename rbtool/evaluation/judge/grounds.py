"""What the verdicts on one log rest on: the method, and what it found or assumed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rbtool.evaluation.judge.estimator import Method
from rbtool.evaluation.judge.model_based import PRESENT_SHARE
from rbtool.models.system import NO_MEMORY, Memory
from rbtool.wording import counted, listed

CONDITION = "A verdict holds only if nothing that the log leaves out drove the actions."


@dataclass(frozen=True, kw_only=True)
class Grounds:
    method: Method
    is_randomised: bool
    """Whether it is known that nothing hidden drove the actions."""
    is_planned: bool = False
    """Whether that is known from a logged plan, with jitter that the log bears out."""
    has_known_effects: bool = False
    """Whether the log shows each action to work the way that the schema says it does."""
    memory: Memory = NO_MEMORY
    controller_memory: Memory = NO_MEMORY
    inputs: Sequence[str] = ()
    drifts: bool = False
    uses_formula: bool = False

    @property
    def condition(self) -> str | None:
        return None if self.is_randomised else CONDITION

    def findings(self) -> list[str]:
        """Return a sentence for each way in which the method is more than a plain one."""
        sentences = []
        if self.is_planned:
            sentences.append(
                "The actions are a logged plan plus random jitter, so their effects are learned "
                "from the jitter, whatever drove the plan."
            )
        if self.memory:
            sentences.append(f"The system has a memory, so its model reads {_past(self.memory)}.")
        if self.controller_memory:
            past = _past(self.controller_memory)
            sentences.append(f"The logged controller has a memory, so its model reads {past}.")
        if self.inputs:
            sentences.append(f"Replayed from the log, as outside inputs: {listed(self.inputs, 8)}.")
        if self.drifts:
            sentences.append(
                "The system changes over the log, so the values are for the system as it was in "
                f"the last {PRESENT_SHARE:.0%}."
            )
        if self.uses_formula:
            sentences.append("Simulated rewards come from the schema's formula.")
        return sentences

    def to_json(self) -> dict[str, Any]:
        simulator = {
            "memory": self.memory.lags,
            "controller_memory": self.controller_memory.lags,
            "inputs": list(self.inputs),
            "drifts": self.drifts,
            "reward": "formula" if self.uses_formula else "learned",
        }
        return {
            "method": self.method,
            "condition": self.condition,
            "findings": self.findings(),
            "simulator": simulator if self.method == "model" else None,
        }


def _past(memory: Memory) -> str:
    latest = "the last step" if memory.lags == 1 else f"the last {counted(memory.lags, 'step')}"
    return f"{latest}, and averages over up to {max(memory.spans)}" if memory.spans else latest
