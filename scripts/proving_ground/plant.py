"""A heated vessel. Most families are this one plant, each with another difficulty switched on.

Inside, temperatures are deviations of about ±2, and heat goes from -1 to 1. The log has a
temperature in its own units, and heat from 0 to 100 or as a switch.
"""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from gymnasium import spaces

from scripts.proving_ground.system import Rule, State, System

_STEPS_A_DAY = 288
_SETPOINT_JUMP_CHANCE = 0.01


@dataclass(kw_only=True)
class Plant(System):
    rows: int
    origin: float
    unit: float
    """The log shows a temperature x as origin + unit * x."""

    # The vessel
    rate: float
    """The share of the way to its steady temperature that the vessel goes in a step."""
    gain: float
    final_gain: float | None = None
    """If this is set, the gain drifts to it over the log."""
    dead_time: int = 0
    process_noise: float = 0.03
    sensor_noise: float = 0.0
    boils_above: float = np.inf
    """Heat beyond this level cools the vessel, which only a log that goes there can show."""
    trips_above: float = np.inf
    """If this is finite, warmer is better, but crossing it ends the episode."""

    # What else acts on it
    load: float = 0.0
    """The size of a disturbance that is not logged."""
    load_memory: float = 0.99
    weather: float = 0.0
    """The size of a logged daily disturbance."""
    has_setpoint: bool = False
    """Whether the temperature to hold is logged, and jumps."""

    # The logged controller
    proportional: float
    integral: float = 0.0
    bias: float = 0.0
    jitter: float = 0.2
    reaction: float = 0.0
    """The share of the unlogged load that the operator sees and makes up for."""
    hysteresis: float | None = None
    """If this is set, the heater is a switch under a thermostat."""

    action = "heat"

    def __post_init__(self) -> None:
        self._is_logged = [True, bool(self.weather), self.has_setpoint]
        self.columns = tuple(compress(("temp", "outside", "setpoint"), self._is_logged))
        self.action_space = spaces.Discrete(2) if self.hysteresis else spaces.Box(0, 100, (1,))
        self.is_dated = self.trips_above == np.inf
        self.is_fair = self.jitter >= 0.1 and not self.reaction and self.final_gain is None
        self.present_share = 1.0 if self.final_gain is None else 0.1

    def reset(self, rng: np.random.Generator) -> State:
        names = ("clock", "temp", "reading", "load", "spell", "setpoint", "memory")
        return {name: np.zeros(1) for name in names} | {"pipe": np.zeros((1, self.dead_time))}

    def observe(self, state: State) -> np.ndarray:
        values = np.column_stack([state["reading"], self._outside(state), state["setpoint"]])
        return self.origin + self.unit * values[:, self._is_logged]

    def control(self, state: State, rng: np.random.Generator) -> np.ndarray:
        error = state["setpoint"] - state["reading"]
        if self.hysteresis:
            state["memory"] = np.where(abs(error) > self.hysteresis, error > 0, state["memory"])
            is_flipped = rng.random(len(error)) < self.jitter / 2
            return (state["memory"].astype(bool) ^ is_flipped).astype(np.int64)
        state["memory"] = np.clip(state["memory"] + self.integral * error, -1, 1)
        heat = self.bias + self.proportional * error + state["memory"]
        heat += self.reaction * state["load"] / self.gain + rng.normal(0, self.jitter, len(error))
        return 50 + 50 * heat.clip(-1, 1)

    def step(
        self, state: State, action: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        noise = rng.normal(size=(4, len(action)))
        heat = 2.0 * action - 1 if self.hysteresis else action / 50 - 1
        pipe = np.column_stack([state["pipe"], heat])
        heat, state["pipe"] = pipe[:, 0], pipe[:, 1:]
        heat = heat - 3 * np.maximum(heat - self.boils_above, 0)
        steady = self._gain_at(state) * heat - state["load"] + self._outside(state)
        temp = state["temp"] + self.rate * (steady - state["temp"]) + self.process_noise * noise[0]
        state["temp"], state["reading"] = temp, temp + self.sensor_noise * noise[1]
        error = state["reading"] - state["setpoint"]
        reward = -abs(error) if self.is_dated else 1 + temp / self.trips_above

        state["clock"] = state["clock"] + 1
        state["load"] = _wander(state["load"], self.load_memory, self.load * noise[2])
        if self.weather:
            state["spell"] = _wander(state["spell"], 0.995, noise[3])
        if self.has_setpoint:
            jumps = rng.random(len(action)) < _SETPOINT_JUMP_CHANCE
            fresh = rng.uniform(-0.8, 0.8, len(action))
            state["setpoint"] = np.where(jumps, fresh, state["setpoint"])
        return self.unit * reward, temp > self.trips_above

    def schema(self) -> dict[str, Any]:
        schema = super().schema()
        if self.is_dated:
            target = "setpoint" if self.has_setpoint else f"({self.origin})"
            schema["reward"] = f"-abs(next.temp - {target})"
        if self.reaction and not self.load_memory:  # This hidden cause leaves no trace in the log.
            schema["effects"] = {"heat": {"temp": "up"}}
        return schema

    def rules(self) -> dict[str, Rule]:
        """Return proportional controllers, with several gains and several temperatures to hold."""
        if self.is_dated:
            choices = [(gain, 0.0) for gain in (-0.3, 0.1, 0.6, 1.5, 5)]
            choices += [(0.6, aim) for aim in (-0.8, -0.3, 0.3, 0.8)]
        else:
            shares = (-1, -0.3, 0, 0.2, 0.4, 0.6, 0.75, 0.9)
            choices = [(3, share * self.trips_above) for share in shares]
        if self.hysteresis:  # A switch has no gain, only a direction.
            choices = [(-1, 0), *((1, aim) for aim in (-1, -0.6, -0.3, 0, 0.3, 0.6, 1))]
        return {f"gain {gain:g}, aim {aim:.2f}": self._rule(gain, aim) for gain, aim in choices}

    def _rule(self, gain: float, aim: float) -> Rule:
        slopes = np.array([-gain, -1 / self.gain, gain + 1 / self.gain])[self._is_logged]
        weight = slopes / self.unit
        bias = (gain + 1 / self.gain) * aim - self.origin * weight.sum()
        signs = np.array([-1.0, 1.0] if self.hysteresis else [1.0])
        return Rule(np.outer(signs, weight), signs * bias)

    def _outside(self, state: State) -> np.ndarray:
        daily = np.sin(2 * np.pi * state["clock"] / _STEPS_A_DAY)
        return self.weather * (daily + 0.5 * state["spell"])

    def _gain_at(self, state: State) -> np.ndarray | float:
        if self.final_gain is None:
            return self.gain
        return np.interp(state["clock"], [0, self.rows], [self.gain, self.final_gain])


def _wander(value: np.ndarray, memory: float, noise: np.ndarray) -> np.ndarray:
    """Take a step of a random process whose spread is that of `noise`."""
    return memory * value + np.sqrt(1 - memory**2) * noise
