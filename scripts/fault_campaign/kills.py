"""SIGKILL, by turns at a random step of the writing and at a random time."""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from scripts.fault_campaign.results import Trial
from scripts.fault_campaign.scenarios.base import Scenario
from scripts.fault_campaign.stage import Run, Stage, staged

DEFAULT_COUNT = 200


def run(scenarios: Sequence[Scenario], seed: int, count: int) -> Iterator[Trial]:
    turns = [*scenarios, *(scenario for scenario in scenarios if not scenario.is_slow)]
    shares = Counter(turns[number % len(turns)].name for number in range(count if turns else 0))
    for scenario in scenarios:
        if not shares[scenario.name]:
            continue
        with staged(scenario) as stage:
            for number in range(shares[scenario.name]):
                chance = random.Random(f"{seed} {scenario.name} {number}")
                yield _kill(stage, chance, is_timed=number % 3 == 2)


def kill_at(stage: Stage, step: int, delay: float | None = None) -> Run:
    """Kill the work ahead of a step, or from outside `delay` seconds after that step began."""

    def from_inside(number: int, _: str) -> None:
        if number == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def from_outside(number: int, child: int) -> None:
        if number == step:
            time.sleep(delay or 0)
            os.kill(child, signal.SIGKILL)

    stage.reset()
    return stage.run(from_inside) if delay is None else stage.run(on_step=from_outside)


def _kill(stage: Stage, chance: random.Random, is_timed: bool) -> Trial:
    steps = stage.rehearsal.steps
    while True:  # A run that ends before its kill does not count.
        step, delay = chance.randrange(len(steps)), None
        if is_timed:
            # Counted from the step before, so that a busy machine moves it little.
            moment = chance.uniform(steps[0].seconds, steps[-1].seconds)
            step = sum(one.seconds <= moment for one in steps) - 1
            delay = moment - steps[step].seconds
        run = kill_at(stage, step, delay)
        if run.ending.code:
            break
    when = "ahead of" if delay is None else f"{delay * 1000:.1f} ms after"
    fault = f"{stage.scenario.name}, killed {when} step {step} ({steps[step].action})"
    was_killed = run.ending.code == -signal.SIGKILL
    problem = stage.judge(run) if was_killed else f"it failed by itself:\n{run.ending.output}"
    return Trial(stage.scenario.family, fault, run.is_in_save, problem)
