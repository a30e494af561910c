"""Systems with discrete choices: offers to customers, a shop's stock, and a course of treatment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from scripts.proving_ground.system import GAMMA, Lookup, Rule, State, System


@dataclass(kw_only=True)
class Offers(System):
    """Each episode is one offer to one customer, who seldom accepts."""

    rows: int
    tastes: np.ndarray
    """[offers, features]: how a customer's features move the log-odds of accepting each offer."""
    habits: np.ndarray
    """The same for the log-odds with which the logged controller makes each offer."""
    base_log_odds: float
    price: float
    logs_propensities: bool

    action = "offer"
    is_dated = False

    def __post_init__(self) -> None:
        offers, features = self.tastes.shape
        self.columns = tuple(f"feature_{number}" for number in range(features))
        self.action_space = spaces.Discrete(offers)

    def reset(self, rng: np.random.Generator) -> State:
        return {"customer": rng.normal(size=(1, len(self.columns)))}

    def observe(self, state: State) -> np.ndarray:
        return state["customer"]

    def control(self, state: State, rng: np.random.Generator) -> np.ndarray:
        scores = state["customer"] @ self.habits.T
        return (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)

    def step(
        self, state: State, action: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        log_odds = self.base_log_odds + (state["customer"] * self.tastes[action]).sum(axis=1)
        chance = 1 / (1 + np.exp(-log_odds))
        # The log has one customer at a time. The truth has many, and is spared the luck.
        accepts = rng.random(1) < chance if len(action) == 1 else chance
        return self.price * accepts, np.ones(len(action), bool)

    def rules(self) -> dict[str, Rule]:
        """Return mixtures of the logged habits with the true tastes, or with their opposite."""
        bias = np.zeros(len(self.tastes))
        return {
            f"{share:g} of the tastes": Rule(
                share * self.tastes + (1 - abs(share)) * self.habits, bias
            )
            for share in (-1, -0.5, -0.2, 0, 0.2, 0.4, 0.7, 1)
        }

    def propensities(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray | None:
        chances = _softmax(observations @ self.habits.T)
        return chances[np.arange(len(actions)), actions] if self.logs_propensities else None

    def schema(self) -> dict[str, Any]:
        return super().schema() | ({"propensity": "propensity"} if self.logs_propensities else {})


@dataclass(kw_only=True)
class Stock(System):
    """A shop orders whole units, which arrive some steps later. Unmet demand is lost."""

    rows: int
    demand: float
    delay: int
    margin: float
    holding_cost: float
    logged_cover: float
    """The logged controller orders up to this multiple of the demand over one delivery."""

    action = "order"
    columns = ("stock", "on_order")

    def __post_init__(self) -> None:
        self._most = round(2 * self.demand) + 1
        self.action_space = spaces.Discrete(self._most + 1)

    def reset(self, rng: np.random.Generator) -> State:
        return {"stock": np.full(1, round(self.demand)), "orders": np.zeros((1, self.delay), int)}

    def observe(self, state: State) -> np.ndarray:
        return np.column_stack([state["stock"], state["orders"].sum(axis=1)])

    def control(self, state: State, rng: np.random.Generator) -> np.ndarray:
        wanted = self._level(self.logged_cover) - self.observe(state).sum(axis=1)
        return np.round(rng.normal(wanted, 1.5)).clip(0, self._most).astype(np.int64)

    def step(
        self, state: State, action: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        orders = np.column_stack([state["orders"], action])
        stock, state["orders"] = state["stock"] + orders[:, 0], orders[:, 1:]
        sold = np.minimum(stock, rng.poisson(self.demand, len(action)))
        state["stock"] = stock - sold
        reward = self.margin * sold - self.holding_cost * state["stock"]
        return reward, np.zeros(len(action), bool)

    def rules(self) -> dict[str, Rule]:
        """Return order-up-to rules. An order k scores -(k - wanted)^2, less what all share."""
        orders = np.arange(self._most + 1.0)
        return {
            f"cover {cover:g}": Rule(
                np.outer(-2 * orders, [1, 1]), 2 * orders * self._level(cover) - orders**2
            )
            for cover in (0.4, 0.6, 0.8, 1, 1.2, 1.5, 1.9, 2.4)
        }

    def _level(self, cover: float) -> float:
        return cover * self.demand * (self.delay + 1)


@dataclass(kw_only=True)
class Treatment(System):
    """A patient moves between numbered states, and then dies, or recovers for a reward of 1."""

    rows: int
    severity: np.ndarray
    """[states]: the log-odds that a stay which ends in each state ends in death."""
    benefits: np.ndarray
    """[states, treatments]: how far a treatment lowers those odds, and leads to milder states."""
    routes: np.ndarray
    """[states, treatments, states]: the log-odds of each successor, before the benefit."""
    habits: np.ndarray
    """[states, treatments]: the log-odds with which the clinician gives each treatment."""
    end_chance: float

    action = "treatment"
    columns = ("state",)
    is_dated = False

    def __post_init__(self) -> None:
        self.action_space = spaces.Discrete(self.benefits.shape[1])
        self._recovery = self.end_chance / (1 + np.exp(self.severity[:, None] - self.benefits))
        self._moves = _softmax(self.routes - self.benefits[:, :, None] * self.severity)

    def reset(self, rng: np.random.Generator) -> State:
        return {"state": rng.integers(len(self.severity), size=1)}

    def observe(self, state: State) -> np.ndarray:
        return state["state"][:, None]

    def control(self, state: State, rng: np.random.Generator) -> np.ndarray:
        scores = self.habits[state["state"]]
        return (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)

    def step(
        self, state: State, action: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        now, (fate, route) = state["state"], rng.random((2, len(action)))
        edges = self._moves[now, action].cumsum(axis=1)[:, :-1]
        state["state"] = (edges < route[:, None]).sum(axis=1)
        chance = self._recovery[now, action]
        # As with the offers, the truth is spared the luck of the reward.
        return 1.0 * (fate < chance) if len(action) == 1 else chance, fate < self.end_chance

    def rules(self) -> dict[str, Lookup]:
        """Return mixtures of the clinician's habits with the true values, or their opposite."""
        values = np.zeros_like(self.benefits)
        for _ in range(100):
            later = self._moves @ values.max(axis=1)
            values = self._recovery + GAMMA * (1 - self.end_chance) * later
        known, usual = (one / one.std(axis=1, keepdims=True) for one in (values, self.habits))
        return {
            f"{share:g} of the values": Lookup(
                (share * known + (1 - abs(share)) * usual).argmax(axis=1)
            )
            for share in (-1, -0.7, -0.5, -0.3, 0, 0.3, 0.5, 1)
        }


def _softmax(scores: np.ndarray) -> np.ndarray:
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)
