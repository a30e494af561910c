"""Noticing that training is going wrong."""

from rbtool.errors import JobError

ADVICE = "Lower the agent's learning rates"


class DivergenceError(JobError):
    def __init__(self, symptom: str) -> None:
        super().__init__(f"Training diverged: {symptom}. {ADVICE}.")


class OutsideError(JobError):
    """An environment or a logger has failed. The run cannot go on, but its agent is sound."""
