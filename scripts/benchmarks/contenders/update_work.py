"""The work that every agent is given: HalfCheetah's sizes, and batches made beforehand."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tensordict import TensorDict

FEATURES = 17
ACTIONS = 6
WIDE, NARROW = 256, 64
"""The widths of the two hidden layers."""
BATCH_SIZE = 256
BATCHES = 64
ACTION_SAMPLES = 10
LEARNING_RATE = 3e-4
POLYAK_RATE = 0.005


class Row(NamedTuple):
    agent: str
    """The name of rbtool's class."""
    discrete: bool = False


CONTINUOUS_CQL, DISCRETE_CQL = "Continuous CQL", "Discrete CQL"
ROWS = {
    CONTINUOUS_CQL: Row("CQL"),
    DISCRETE_CQL: Row("CQL", discrete=True),
    "TD3+BC": Row("TD3BC"),
    "IQL": Row("IQL"),
    "SAC": Row("SAC"),
    "Discrete SAC": Row("SAC", discrete=True),
    "Cal-QL": Row("CalQL"),
    "ReBRAC": Row("ReBRAC"),
    "AWAC": Row("AWAC"),
    "EDAC": Row("EDAC"),
    "DQN": Row("DQN", discrete=True),
    "BC": Row("BC"),
}
AGAINST_D3RLPY = list(ROWS)[:5]


def rbtool_options(agent: str, discrete: bool = False) -> dict[str, Any]:
    """Return the options that give one of rbtool's agents the peers' work: its paper's update."""
    samples = None if discrete else ACTION_SAMPLES
    cql = {
        "reach": 1.0,
        "action_samples": samples,
        "critic_lr": LEARNING_RATE,
        "polyak_rate": POLYAK_RATE,
    }
    published: dict[str, dict[str, Any]] = {
        "CQL": cql,
        "CalQL": cql,
        "IQL": {"advantage_weight": 3.0},
        "AWAC": {"advantage_weight": 1.0},
        "TD3BC": {"q_weight": 2.5},
        "ReBRAC": {"actor_penalty": 0.05},
        "EDAC": {"reach": 1.0},
    }
    unaveraged = {} if agent in ("SAC", "DQN") else {"average_steps": 1}
    return {"hidden_sizes": [WIDE, WIDE], **unaveraged, **published.get(agent, {})}


def rbtool_task(discrete: bool, precision: Any, device: str = "cpu") -> Any:
    import torch
    from gymnasium.spaces import Box, Discrete

    from rbtool import Task

    return Task(
        observation_space=Box(-10, 10, (FEATURES,)),
        action_space=Discrete(ACTIONS) if discrete else Box(-1, 1, (ACTIONS,)),
        observation_stats={},
        device=torch.device(device),
        precision=precision,
        seed=0,
    )


def array_batches(discrete: bool) -> list[dict[str, NDArray[Any]]]:
    random = np.random.default_rng(0)
    shape = (BATCHES, BATCH_SIZE)
    if discrete:
        actions = random.integers(ACTIONS, size=shape)
    else:
        actions = random.uniform(-1, 1, (*shape, ACTIONS)).astype(np.float32)
    columns = {
        "observation": random.standard_normal((*shape, FEATURES), np.float32),
        "action": actions,
        "next_observation": random.standard_normal((*shape, FEATURES), np.float32),
        "reward": random.standard_normal((*shape, 1), np.float32),
        "terminated": random.random((*shape, 1)) < 0.01,
    }
    return [{name: column[i] for name, column in columns.items()} for i in range(BATCHES)]


def tensordict_batches(discrete: bool) -> "list[TensorDict]":
    """Return the batches in the step layout, with what Cal-QL and ReBRAC read from later steps."""
    # d3rlpy's environment has no tensordict.
    from tensordict import TensorDict

    return [
        TensorDict(
            {
                "observation": batch["observation"],
                "action": batch["action"],
                ("next", "observation"): batch["next_observation"],
                ("next", "reward"): batch["reward"],
                ("next", "terminated"): batch["terminated"],
                ("next", "done"): batch["terminated"],
                ("next", "action"): batch["action"],
                ("next", "has_action"): ~batch["terminated"],
                "return_to_go": batch["reward"][:, 0],
                "horizon": np.ones(BATCH_SIZE),
            },
            [BATCH_SIZE],
        )
        for batch in array_batches(discrete)
    ]
