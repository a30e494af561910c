"""The public tasks. Each is a log, and the true system that says how good a policy is.

rbtool reads each of these logs as it is, with no schema.
"""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

import rbtool
from rbtool.config.environments import published_scores
from rbtool.data.episodes import EpisodeLinks
from rbtool.data.metadata import EnvRecipe
from rbtool.evaluation.statistics import normalized
from scripts.score_tables import dope
from scripts.score_tables.runs import Runs
from scripts.score_tables.systems import (
    DMSD,
    Actor,
    Locomotion,
    LoggedPID,
    Outcome,
    SafetyHalfCheetah,
    TrueSystem,
)

GAMMA = 0.99
HORIZON = 700  # Later rewards count for under 0.1% of a value.
MEDIUM_STEPS = 1_000_000


class LoggedEpisode(NamedTuple):
    observations: np.ndarray
    rewards: np.ndarray
    has_terminated: bool


@dataclass(frozen=True, kw_only=True)
class PublicTask:
    log: Path
    system: TrueSystem
    reference_scores: Sequence[float]
    """The returns whose normalised scores are 0 and 100."""
    starts: Literal["episodes", "all"]
    """The logged states that the judge values on this log: the episodes' first ones, or all."""
    value_runs: int
    return_runs: int
    logged_controller: Callable[[], Actor] | None = None
    """Makes the controller that acted in the log, where its value cannot be read from the log."""

    def true_return(self, actor: Actor) -> Outcome:
        """Return the undiscounted return of fresh episodes, which end at the time limit."""
        self.system.reset(self.return_runs)
        return self.system.run(actor, self.system.episode_steps)

    def score(self, episode_return: float) -> float:
        """Return the normalised score of a return."""
        return float(normalized(np.array(episode_return), self.reference_scores))

    def true_value(self, actor: Actor) -> Outcome:
        """Return what the judge estimates: the discounted value of `starts`, with no time limit."""
        states = self._at_starts([episode.observations for episode in self._episodes])
        picked = np.random.default_rng(0).permutation(len(states))[: self.value_runs]
        self.system.start_from(states[picked])
        return self.system.run(actor, HORIZON, GAMMA)

    def logged_return(self) -> float:
        """Return the mean return of the log's finished episodes."""
        returns = [
            episode.rewards.sum()
            for episode in self._episodes
            if episode.has_terminated or len(episode.rewards) == self.system.episode_steps
        ]
        return float(np.mean(returns))

    def logged_value(self) -> float:
        """Return the true value of the logged behaviour."""
        if self.logged_controller:
            return self.true_value(self.logged_controller()).mean
        return float(self._at_starts([_values_along(one) for one in self._episodes]).mean())

    def _at_starts(self, episodes: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([rows if self.starts == "all" else rows[:1] for rows in episodes])

    @cached_property
    def _episodes(self) -> list[LoggedEpisode]:
        steps = rbtool.load_dataset(self.log)[:]
        observations, ids = steps["observation"].numpy(), steps["collector", "traj_ids"].numpy()
        rewards, terminated, ends = (
            steps["next", name].numpy().ravel() for name in ("reward", "terminated", "done")
        )
        links = EpisodeLinks.find(ids, ends)
        return [
            LoggedEpisode(observations[rows], rewards[rows].astype(float), terminated[rows[-1]])
            for rows in np.split(links.order, np.cumsum(links.lengths)[:-1])
        ]


def _values_along(episode: LoggedEpisode) -> np.ndarray:
    """Return each step's discounted return. An episode that was cut goes on at its mean reward."""
    later = 0.0 if episode.has_terminated else episode.rewards.mean() / (1 - GAMMA)
    values = np.empty(len(episode.rewards))
    for step in reversed(range(len(values))):
        values[step] = later = episode.rewards[step] + GAMMA * later
    return values


def dmsd(runs: Runs | None, datasets: Path, seed: int) -> PublicTask:
    return PublicTask(
        log=datasets / "neorl2" / "DMSD-high-100000-train.npz",
        system=DMSD(),
        reference_scores=(30.60, 849.51),
        starts="episodes",
        value_runs=1000,
        return_runs=1000,
        logged_controller=LoggedPID,  # Over a third of a value lies beyond these short episodes.
    )


def safety_halfcheetah(runs: Runs, datasets: Path, seed: int) -> PublicTask:
    return PublicTask(
        log=datasets / "neorl2" / "SafetyHalfCheetah-high-100000-train.npz",
        system=SafetyHalfCheetah(),
        reference_scores=(-283, 2507),
        starts="all",
        value_runs=200,
        return_runs=20,
    )


def medium(env_id: str, number: int, runs: Runs, datasets: Path, seed: int) -> PublicTask:
    """Return the task whose log is sampled from one of DOPE's policies, and collect that log."""
    file = shlex.quote(str(dope.weights_file(datasets, env_id, number)))
    policy = f"policy._target_={dope.__name__}.sampling_policy +policy.file={file}"
    size = f"env.num_envs=20 collector.total_frames={MEDIUM_STEPS}"
    reference_scores = published_scores(EnvRecipe(env_id))
    assert reference_scores is not None
    return PublicTask(
        log=runs.rbtool(f"collect env.id={env_id} {policy} {size} seed={seed}"),
        system=Locomotion(env_id),
        reference_scores=reference_scores,
        starts="episodes",
        value_runs=50,
        return_runs=20,
    )


TASKS: dict[str, Callable[[Runs, Path, int], PublicTask]] = {
    "dmsd": dmsd,
    "safety_halfcheetah": safety_halfcheetah,
    "hopper_medium": partial(medium, "Hopper-v5", 5),
    "halfcheetah_medium": partial(medium, "HalfCheetah-v5", 1),
}
"""Each takes the kept runs, the folder of datasets, and the seed of any log that is collected."""
