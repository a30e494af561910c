"""Choosing the method that values policies on a log, and a simulator for the judge's checks."""

import logging
from collections.abc import Sequence
from functools import partial

from rbtool.errors import InputError
from rbtool.evaluation.judge.doubly_robust import (
    DoublyRobustEstimator,
    prefers_doubly_robust,
    why_not_doubly_robust,
)
from rbtool.evaluation.judge.doubts import POOR_MODEL, Doubt
from rbtool.evaluation.judge.estimator import Deadline, Estimator, Method, OnProgress
from rbtool.evaluation.judge.fitted_q import FittedQEstimator
from rbtool.evaluation.judge.limit_checks import LimitCheck
from rbtool.evaluation.judge.memory_checks import forgetful_method, memory_of_table
from rbtool.evaluation.judge.model_based import ModelEstimator, why_no_model
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.logs.schema import Schema
from rbtool.models.policy import Policy
from rbtool.models.system import NO_MEMORY
from rbtool.wording import argument

logger = logging.getLogger(__name__)


class Methods:
    """The estimator that suits a log, and the one model that is learned of it, if any is.

    That model is usually the estimator itself. Otherwise it serves only for checks.

    Args:
        asked: The user's `--method`.
        suspects_memory: Whether the log shows signs that its controller had a memory.
        is_choosing: As for a `Judge`.
    """

    def __init__(
        self,
        steps: JudgedSteps,
        policies: Sequence[Policy],
        schema: Schema,
        *,
        asked: Method | None,
        suspects_memory: bool,
        is_choosing: bool,
        on_progress: OnProgress,
        deadline: Deadline,
    ) -> None:
        self._steps, self._limits, self._is_choosing = steps, schema.limits, is_choosing
        self._why_no_model = why_no_model(steps, policies)
        self._learn_model = partial(
            ModelEstimator, steps, schema, suspects_memory, on_progress, deadline
        )
        self._model: ModelEstimator | None = None
        self.memory = NO_MEMORY
        """How much of its past the system remembers."""
        self._fitted_q = FittedQEstimator(steps, on_progress, deadline)
        self.estimator: Estimator
        if self._try_doubly_robust(asked, policies):
            self.estimator = DoublyRobustEstimator(steps, on_progress)
        else:
            self.estimator = self._try_model(asked) or self._fitted_q

    def estimator_for(self, policy: Policy) -> Estimator:
        """Return the log's estimator, unless that is a table and the policy's memory fits none."""
        own = self.estimator
        is_unsuited = isinstance(own, DoublyRobustEstimator) and not own.suits(policy)
        return self._fitted_q if is_unsuited else own

    @property
    def trusted_model(self) -> ModelEstimator | None:
        """The model that checks may rely on. While choosing, even a rough one beats none."""
        return self._model if self._model is self.estimator or self._is_choosing else None

    def doubt_about_memory(self, policy: Policy) -> Doubt | None:
        """Doubt an estimator that reads less of the past than the system remembers."""
        if self._model is self.estimator:
            return None
        inputs = self._model.structure.inputs if self._model else ()
        return forgetful_method(self._steps, policy, self.memory, inputs)

    def limit_check(self) -> LimitCheck:
        """Return the check of the schema's limits, which may take some more learning."""
        robust = self.estimator if isinstance(self.estimator, DoublyRobustEstimator) else None
        model = self._model_for_limits() if self._limits else "there are no limits"
        return LimitCheck(self._limits, self._steps, model, robust)

    def _model_for_limits(self) -> ModelEstimator | str:
        """Return a model in which policies can be run, or else the reason why there is none."""
        if trusted := self.trusted_model:
            return trusted
        if self._why_no_model:
            return f"that takes a simulator, and {self._why_no_model}"
        if not (self._model or (self._steps.gamma == 0 and self._steps.continues.any())):
            return f"that takes a simulator, which only {argument('method', 'model')} has"
        # Without a discount, a value needs no runs, but a limit still does.
        model = self._model or self._learn_model()
        return model if model.reproduces_log() else POOR_MODEL

    def _try_doubly_robust(self, asked: Method | None, policies: Sequence[Policy]) -> bool:
        """Return whether to use that method, which by default is not used on a memory."""
        steps = self._steps
        if asked == "dr" and (reason := why_not_doubly_robust(steps, policies)):
            raise InputError(
                f"{argument('method', 'dr')} cannot be used, since {reason}. Leave "
                f"{argument('method')} out."
            )
        if not (asked == "dr" if asked else prefers_doubly_robust(steps, policies)):
            return False
        if not (self._why_no_model or steps.is_one_step):
            self.memory = memory_of_table(steps)
        return asked == "dr" or not self.memory

    def _try_model(self, asked: Method | None) -> ModelEstimator | None:
        """Learn a model if that is possible, and return it if it is to give the values."""
        if not (reason := self._why_no_model):
            # Even for another method, a first simulator shows whether the system has a memory.
            self._model = model = self._learn_model()
            self.memory = model.structure.memory
            if asked or self.memory:
                return None if asked == "fqe" else model
            if self._is_choosing and model.is_rough():
                reason = "the simulator is too rough to rank policies"
            elif model.reproduces_log():
                return model
        if asked == "model":
            raise InputError(
                f"{argument('method', 'model')} cannot be used, since {reason}. Use "
                f"{argument('method', 'fqe')}."
            )
        if asked is None:
            logger.info(f"Fitted Q evaluation is used, since {reason or POOR_MODEL}.")
        return None
