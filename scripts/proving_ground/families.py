"""The families of systems. Each draws a system's constants, units and length of log from a seed."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.random import Generator

from scripts.proving_ground.decisions import Offers, Stock, Treatment
from scripts.proving_ground.plant import Plant
from scripts.proving_ground.system import Recording, System, record


def dead_time(rng: Generator) -> System:
    """An action shows 3 to 10 steps later, through a noisy sensor."""
    return draw_plant(
        rng, dead_time=int(rng.integers(3, 11)), sensor_noise=rng.uniform(0.02, 0.1), load=0.3
    )


def pi_controller(rng: Generator) -> System:
    """The controller's integrator is not logged. Half of the logs have no jitter."""
    jitter, integral = rng.choice([0, 0.2]), rng.uniform(0.005, 0.03)
    delay = int(rng.integers(0, 6))
    return draw_plant(
        rng, integral=integral, jitter=jitter, dead_time=delay, sensor_noise=0.03, load=0.6
    )


def thermostat(rng: Generator) -> System:
    """The state of a thermostat is not logged. Half of the logs have no random switching."""
    jitter, delay = rng.choice([0, 0.2]), int(rng.integers(0, 4))
    return draw_plant(
        rng, hysteresis=rng.uniform(0.4, 0.9), jitter=jitter, dead_time=delay, load=0.3
    )


def slow_hidden_cause(rng: Generator) -> System:
    """The operator partly makes up for an unlogged load, so more heat goes with less warmth."""
    return _hidden_cause(rng, memory=rng.uniform(0.8, 0.98))


def fresh_hidden_cause(rng: Generator) -> System:
    """Here the load is new at each step and leaves no trace, so the schema has `effects`."""
    return _hidden_cause(rng, memory=0)


def outside_inputs(rng: Generator) -> System:
    """The weather has a daily cycle, and the setpoint jumps. Both are logged."""
    return draw_plant(rng, weather=rng.uniform(0.3, 0.7), has_setpoint=True)


def rare_trip(rng: Generator) -> System:
    """The best reward lies beside a limit that the log crosses about ten times."""
    plant = draw_plant(rng, bias=0)
    pole = 1 - plant.rate * (1 + plant.gain * plant.proportional)
    shocks = np.hypot(plant.process_noise, plant.rate * plant.gain * plant.jitter)
    limit = NormalDist().inv_cdf(1 - 14 / plant.rows) * shocks / np.sqrt(1 - pole**2)
    return replace(plant, trips_above=limit)


def narrow_log(rng: Generator) -> System:
    """The log stays cold. In half of the systems, the heat that it never tried does harm."""
    boils_above = rng.choice([np.inf, -0.3])
    return draw_plant(rng, bias=-0.7, proportional=0.15, jitter=0.05, boils_above=boils_above)


def drift(rng: Generator) -> System:
    """The heater's gain changes over the log. The truth is that of the log's last tenth."""
    return draw_plant(rng, final_gain=rng.choice([0.6, 5]), dead_time=1)


def one_step(rng: Generator) -> System:
    """Each episode is one choice, and rewards are rare. Half of the logs have propensities."""
    shape = rng.integers(3, 7), rng.integers(2, 7)
    return Offers(
        rows=_rows(rng),
        tastes=rng.normal(0, 1 / np.sqrt(shape[1]), shape),
        habits=rng.normal(0, 0.7 / np.sqrt(shape[1]), shape),
        base_log_odds=rng.uniform(-4, -2.5),
        price=10 ** rng.uniform(-1, 3),
        logs_propensities=rng.random() < 0.5,
    )


def stock(rng: Generator) -> System:
    """Orders are whole numbers, deliveries are late, and demand is random."""
    margin = 10 ** rng.uniform(-1, 2)
    return Stock(
        rows=_rows(rng),
        demand=rng.uniform(2, 5),
        delay=int(rng.integers(1, 4)),
        margin=margin,
        holding_cost=margin * rng.uniform(0.1, 0.3),
        logged_cover=rng.choice([0.7, 1.8]),
    )


def treatment(rng: Generator) -> System:
    """The states are numbered, only survival is rewarded, and some treatments are seldom given."""
    shape = rng.integers(15, 120), rng.integers(3, 9)
    benefits = rng.normal(0, rng.uniform(0.2, 0.6), shape)
    return Treatment(
        rows=_rows(rng),
        severity=rng.normal(-1, 1, shape[0]),
        benefits=benefits,
        routes=rng.normal(0, 2, (shape[0], 1, shape[0])) + rng.normal(0, 0.5, (*shape, shape[0])),
        habits=rng.uniform(0, 1.5) * benefits + rng.normal(0, 1, shape),
        end_chance=rng.uniform(0.08, 0.25),
    )


FAMILIES: dict[str, Callable[[Generator], System]] = {
    family.__name__: family
    for family in (
        dead_time,
        pi_controller,
        thermostat,
        slow_hidden_cause,
        fresh_hidden_cause,
        outside_inputs,
        rare_trip,
        narrow_log,
        drift,
        one_step,
        stock,
        treatment,
    )
}


def draw(family: str, seed: int) -> Recording:
    """Return the log of one system of a family."""
    rng = np.random.default_rng([seed, zlib.crc32(family.encode())])
    return record(FAMILIES[family](rng), rng)


def _rows(rng: Generator) -> int:
    return round(5000 * 20 ** rng.random())


def draw_plant(rng: Generator, **chosen: Any) -> Plant:
    """Return a plant under a sluggish controller that misses its setpoint."""
    unit = 10 ** rng.uniform(-1, 2)
    drawn = {
        "rows": _rows(rng),
        "origin": round(unit * rng.uniform(-5, 30), 2),
        "unit": unit,
        "rate": rng.uniform(0.04, 0.12),
        "gain": rng.uniform(1.5, 2.5),
        "proportional": rng.uniform(0.1, 0.3),
        "bias": rng.choice([-1, 1]) * rng.uniform(0.1, 0.25),
    }
    return Plant(**drawn | chosen)


def _hidden_cause(rng: Generator, memory: float) -> Plant:
    reaction = rng.uniform(0.4, 0.8)
    return draw_plant(rng, load=1.0, load_memory=memory, reaction=reaction, jitter=0.06, bias=0)
