"""ICU-Sepsis, from the package `icu-sepsis`: 713 numbered states of a patient, and 25 treatments.

The log follows the clinicians' policy, and like a hospital's it has no propensities. A score is the
chance of survival, with no discount.
"""

from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pandas as pd

from scripts.score_tables.plants.case import LOGGING, SCORING, Actor, Case, Outcome

PATIENTS, RUNS = 17_000, 2000
STATES, TREATMENTS = 713, 25
SURVIVAL = 714  # The number of the state that ends a stay well.
LONGEST_STAY = 500


class Sepsis(Case):
    columns = ("state",)

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.env = gymnasium.make("icu_sepsis:Sepsis/ICU-Sepsis-v2")
        dynamics = self.env.unwrapped.dynamics
        self.clinicians = self.env.unwrapped.expert_policy[:STATES]
        self._admissions = dynamics["d_0"][:STATES]
        self._moves = dynamics["tx_mat"][:STATES, :, :STATES]
        self._recoveries = dynamics["tx_mat"][:STATES, :, SURVIVAL]

    def write_log(self, folder: Path) -> Path:
        rng, rows = self.rng(LOGGING), []
        for patient in range(PATIENTS):
            state, _ = self.env.reset(seed=int(rng.integers(2**32)))
            for step in count():
                treatment = rng.choice(TREATMENTS, p=self.clinicians[state])
                following, reward, has_ended, is_cut, _ = self.env.step(treatment)
                rows.append((patient, step, state, treatment, int(reward), int(has_ended)))
                if has_ended or is_cut:
                    break
                state = following
        names = ["patient", "step", "state", "treatment", "survived", "stay_ended"]
        pd.DataFrame(rows, columns=names).to_csv(folder / "log.csv", index=False)
        return folder / "log.csv"

    def schema(self) -> dict[str, Any]:
        return {
            "episode": "patient",
            "step": "step",
            "observation": ["state"],
            "categories": "state",
            "action": "treatment",
            "reward": "survived",
            "terminated": "stay_ended",
        }

    def chances(self, policy: np.ndarray) -> np.ndarray:
        """Return the exact chance of survival from each state, under a [states, treatments]."""
        moves = np.einsum("st,stn->sn", policy, self._moves)
        return np.linalg.solve(np.eye(STATES) - moves, (policy * self._recoveries).sum(axis=1))

    def survival(self, policy: np.ndarray) -> float:
        """Return the exact chance of survival of a new patient."""
        return float(self._admissions @ self.chances(policy))

    def run(self, actor: Actor | None) -> Outcome:
        """An actor may have a memory, so it is simulated, in a way that leaves little noise.

        Its chance is the clinicians' exact one, plus what each of its treatments adds to theirs.
        No simulated stay ends. Each step is weighted by the chance that the stay lasts so long.
        """
        scores = np.full(RUNS, self.survival(self.clinicians))
        if actor is None:
            return Outcome(scores)
        rng, chances = self.rng(SCORING), self.chances(self.clinicians)
        advantages = self._recoveries + self._moves @ chances - chances[:, None]
        states, staying = rng.choice(STATES, RUNS, p=self._admissions), np.ones(RUNS)
        for _ in range(LONGEST_STAY):
            treatments = actor(states[:, None].astype(float)).ravel()
            scores += staying * advantages[states, treatments]
            moves = self._moves[states, treatments].cumsum(axis=1)
            staying *= moves[:, -1]
            states = (moves < rng.random((RUNS, 1)) * moves[:, -1:]).sum(axis=1)
            if staying.mean() < 1e-3:
                break
        return Outcome(scores)

    @cached_property
    def best_treatments(self) -> np.ndarray:
        """The optimal policy, by policy iteration on the true model."""
        chances = self.chances(self.clinicians)
        while True:
            treatments = (self._recoveries + self._moves @ chances).argmax(axis=1)
            earlier, chances = chances, self.chances(np.eye(TREATMENTS)[treatments])
            if np.allclose(chances, earlier):
                return treatments

    def reference_actor(self) -> Actor:
        return lambda observations: self.best_treatments[observations[:, 0].astype(int)]
