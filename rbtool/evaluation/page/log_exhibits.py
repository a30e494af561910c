"""The evidence that the log gives by itself: its runs, and how well a simulator predicts them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from rbtool.analysis.markup import Content, tag
from rbtool.data.steps import Array
from rbtool.evaluation.judge.doubts import POOR_MODEL
from rbtool.evaluation.judge.judge import Judge
from rbtool.evaluation.judge.model_based import why_no_model
from rbtool.evaluation.page.actuators import Actuators, Usage
from rbtool.evaluation.page.charts import (
    DASHED,
    LOG,
    SIMULATOR,
    Series,
    line_chart,
)
from rbtool.evaluation.page.elements import (
    legend,
    long_table,
    row_of_charts,
    three_digits,
)
from rbtool.evaluation.page.trajectories import (
    ForecastTrial,
    Trajectories,
    measured,
)
from rbtool.evaluation.phrases import METHODS
from rbtool.models.policy import Policy
from rbtool.models.simulated_limits import SimulatedLimits
from rbtool.wording import counted


class LogExhibits:
    """What the log shows by itself, which is the same beside every policy.

    Args:
        limits: Those of the schema's limits that could be checked.
    """

    def __init__(self, judge: Judge, policies: Sequence[Policy], limits: Sequence[str]) -> None:
        self.steps = steps = judge.steps
        self._limits = SimulatedLimits(limits, steps) if limits else None
        self.labels = {one.name: one.labels for one in steps.categories}
        """Those of each category, which a simulator measures as a flag for each."""
        self.actuators = Actuators.of(steps)
        self.usage = Usage.of_log(steps, self.actuators)
        self.is_one_step = steps.is_one_step
        self.model = None if self.is_one_step else judge.model
        """The estimator with a simulator, if there is one and it has more than a step to show."""
        self._method, self._obstacle = judge.estimator.method, why_no_model(steps, policies)

    @cached_property
    def runs(self) -> Trajectories:
        assert self.model
        return Trajectories.logged(self.model, self.steps, self.actuators)

    @property
    def states(self) -> Array:
        assert self.model
        return measured(self.model.system.state, self.steps)

    def bounds(self, name: str) -> list[float]:
        """Return where the limits bound a measurement or an action."""
        return self._limits.bounds(name) if self._limits else []

    def why_no_runs(self) -> str:
        if self.is_one_step:
            return "Each decision stands alone here, so there are no runs to simulate."
        opening = f"The values come from {METHODS[self._method]}, which has no simulator."
        if self._obstacle:
            return f"{opening} None could be learned, since {self._obstacle}."
        cause = "the states make a table" if self._method == "dr" else POOR_MODEL
        return (
            f"{opening} Unless --method asked for it, it was chosen because {cause}. "
            "--method model uses a simulator all the same."
        )

    def forecasts(self, most: int) -> Iterator[Content]:
        """Show how well the simulator predicts stretches of the log that it has not learned."""
        assert self.model
        trial, names = ForecastTrial.of(self.model, self.steps), self.steps.system_names
        if not trial.columns:
            yield tag("p", "Every measurement is constant or replayed, so none is predicted.")
            return
        (own, plain), ahead = trial.errors(), np.arange(len(trial.logged))
        columns = sorted(trial.columns, key=lambda one: -own[:, one].sum() / plain[:, one].sum())
        # One draw of a category's flag shows only luck, so those are left to the table.
        amounts = [one for one in columns if self.steps.source_names[one] not in self.labels]
        yield tag(
            "p",
            "The simulator was given the start, the logged actions and any outside inputs of "
            f"{trial.logged.shape[1]:,} stretches that it had not learned from. Its error is set "
            "beside that of guessing that nothing changes.",
            " The charts show the measurements that it predicts worst." if amounts[most:] else "",
        )
        if amounts:
            yield legend((SIMULATOR, "simulator"), (LOG, "log"), (DASHED, "no change"))
        for column in amounts[:most]:
            errors = [
                Series(ahead, plain[:, column], DASHED),
                Series(ahead, own[:, column], SIMULATOR),
            ]
            charts = {"mean error": line_chart(errors, "steps ahead")}
            titles = "a typical stretch", "a poor stretch (9 in 10 are better)"
            for title, stretch in zip(titles, trial.typical_and_poor(column), strict=True):
                pair = (trial.logged, LOG), (trial.simulated, SIMULATOR)
                lines = [Series(ahead, one[:, stretch, column], colour) for one, colour in pair]
                charts[title] = line_chart(lines, "steps ahead")
            yield row_of_charts(names[column], charts)

        shown = sorted({1, min(10, ahead[-1]), ahead[-1]})
        rows = [
            [
                names[one],
                *("{} ({})".format(*three_digits(own[n, one], plain[n, one])) for n in shown),
            ]
            for one in columns
        ]
        header = ["", *(f"{counted(n, 'step')} ahead" for n in shown)]
        yield tag("p", 'These are the mean errors, with those of "no change" in brackets.')
        yield long_table(rows, header)
        yield tag(
            "p.aside",
            "The simulator draws its own noise, so even a perfect one keeps an error. Where only "
            'chance moves a measurement, that error is as large as that of "no change", or larger. '
            "The logged actions do not react to the simulator's noise, so they cannot steer an "
            "unstable system for long. For such a system, go by the first steps and by the checks.",
        )
