"""DOPE's published policies for Hopper and HalfCheetah, as rbtool's policies.

Each is two ReLU layers, and then the mean and the log-deviation of a Gaussian under a tanh.
"""

from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces

from rbtool.models.networks import Layer
from rbtool.models.policy import Policy
from rbtool.models.sampling_policy import SamplingPolicy

NUMBERS = range(11)
"""The numbers of an environment's policies, roughly from bad to good."""


def weights_file(datasets: Path, env_id: str, number: int) -> Path:
    return datasets / "dope" / f"{env_id.lower().removesuffix('-v5')}_online_{number}.npz"


def deterministic_policy(file: Path | str, *, ignored_inputs: int = 0) -> Policy:
    """Return the policy whose action is the tanh of the mean.

    Args:
        ignored_inputs: How many more values the observation has in front, such as an x position.
    """
    (weight, bias), second, mean = _layers(file, "fc0", "fc1", "last_fc")
    weight = torch.nn.functional.pad(weight, (ignored_inputs, 0))
    observations = spaces.Box(-np.inf, np.inf, weight.shape[1:], np.float32)
    actions = spaces.Box(-1, 1, mean[1].shape, np.float32)
    policy = Policy(observations, actions, [len(bias), len(second[1])])
    policy.load_layers([(weight, bias), second, mean])
    return policy


def sampling_policy(file: str) -> SamplingPolicy:
    """Return the policy that draws its actions. `collect` takes this as `policy._target_`."""
    *hidden, mean, log_std = _layers(file, "fc0", "fc1", "last_fc", "last_fc_log_std")
    weight, bias = map(torch.cat, zip(mean, log_std, strict=True))
    policy = SamplingPolicy(deterministic_policy(file))
    policy.load_layers([*hidden, (weight, bias)])
    return policy


def _layers(file: Path | str, *names: str) -> list[Layer]:
    with np.load(file) as arrays:
        return [
            (torch.from_numpy(arrays[f"{name}/weight"]), torch.from_numpy(arrays[f"{name}/bias"]))
            for name in names
        ]
