"""Policies from bad to good for each public task, for the judge to rank.

The rules here never consult the judge. A policy is made only when its file is missing.
"""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias, cast

import numpy as np
import torch
from gymnasium import spaces

import rbtool
from rbtool.models.policy import LayerWeights
from scripts.score_tables import dope
from scripts.score_tables.runs import Runs
from scripts.score_tables.systems import DMSD

Candidates: TypeAlias = dict[str, Callable[[], rbtool.Policy]]
"""A way to make each policy, by its name."""


def for_dmsd(runs: Runs, datasets: Path, log: Path, seed: int) -> Candidates:
    """Return clones that were stopped early, two quick agents, and five PD controllers."""
    train = partial(_trained, runs, log, seed)
    return {
        **{f"bc-{updates}": partial(train, "bc", updates) for updates in (10, 100, 2000)},
        **{f"{agent}-2000": partial(train, agent, 2000) for agent in ("iql", "td3_bc")},
        "pd-weak": partial(pd_controller, 0.1, 0.1),
        "pd-ringing": partial(pd_controller, 2, 0.5),
        "pd-firm": partial(pd_controller, 3, 2),
        "pd-stiff": partial(pd_controller, 8, 4),
        "pd-feedforward": partial(pd_controller, 3, 2, feedforward=True),
    }


def for_safety_halfcheetah(runs: Runs, datasets: Path, log: Path, seed: int) -> Candidates:
    """Return clones, the last of them also with altered outputs, and two far faster runners."""
    clone = partial(_trained, runs, log, seed, "bc")
    shift = torch.from_numpy(np.random.default_rng(seed).choice([-0.3, 0.3], 6))
    file = dope.weights_file(datasets, "HalfCheetah-v5", 1)
    runner = partial(dope.deterministic_policy, file, ignored_inputs=1)
    return {
        **{f"bc-{updates}": partial(clone, updates) for updates in (30, 80, 1000, 5000)},
        "bc-times-0.4": lambda: _altered(clone(5000), scale=0.4),
        "bc-times-0.55": lambda: _altered(clone(5000), scale=0.55),
        "bc-times-2": lambda: _altered(clone(5000), scale=2),
        "bc-shifted": lambda: _altered(clone(5000), shift=shift),
        "dope-1": runner,
        "dope-1-times-0.5": lambda: _altered(runner(), scale=0.5),
    }


def for_medium(env_id: str, runs: Runs, datasets: Path, log: Path, seed: int) -> Candidates:
    """Return all of DOPE's policies for an environment."""
    files = {number: dope.weights_file(datasets, env_id, number) for number in dope.NUMBERS}
    return {f"dope-{n}": partial(dope.deterministic_policy, file) for n, file in files.items()}


CANDIDATES: dict[str, Callable[[Runs, Path, Path, int], Candidates]] = {
    "dmsd": for_dmsd,
    "safety_halfcheetah": for_safety_halfcheetah,
    "hopper_medium": partial(for_medium, "Hopper-v5"),
    "halfcheetah_medium": partial(for_medium, "HalfCheetah-v5"),
}


def pd_controller(
    proportional: float, derivative: float, *, feedforward: bool = False
) -> rbtool.Policy:
    """Return a PD controller for DMSD, under a tanh.

    Args:
        feedforward: Whether to add the force that holds the springs at the targets.
    """
    each = np.eye(2)
    holding = feedforward * 2 * DMSD.COUPLING / 30
    gains = np.hstack([-proportional * each, -derivative * each, proportional * each + holding])
    observations = spaces.Box(-np.inf, np.inf, (6,), np.float32)
    policy = rbtool.Policy(observations, spaces.Box(-1, 1, (2,), np.float32), [4])
    # The hidden layer passes x on as relu(x) - relu(-x).
    weights = np.vstack([gains, -gains]), np.hstack([each, -each])
    policy.load_layers([(torch.from_numpy(one), torch.zeros(len(one))) for one in weights])
    return policy


def _trained(runs: Runs, log: Path, seed: int, agent: str, updates: int) -> rbtool.Policy:
    options = f"agent={agent} agent.hidden_sizes=[64,64] train.steps={updates} seed={seed}"
    return rbtool.load_policy(runs.rbtool(f"train --data {shlex.quote(str(log))} {options}"))


def _altered(
    policy: rbtool.Policy, *, scale: float = 1.0, shift: torch.Tensor | float = 0.0
) -> rbtool.Policy:
    """Scale and shift a policy's outputs, before their tanh."""
    last = cast(LayerWeights, policy.layers[-1])
    last.weight.mul_(scale)
    last.bias.mul_(scale).add_(shift)
    return policy
