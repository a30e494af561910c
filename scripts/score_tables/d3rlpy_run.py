"""d3rlpy's mean return, given an agent, a dataset's file, an environment, updates and a seed.

Its options are its defaults, with rbtool's batch size, scaling and continuous CQL penalty.
"""

import sys

import d3rlpy
import gymnasium
import h5py
import numpy as np
from d3rlpy import algos
from d3rlpy.preprocessing import MinMaxActionScaler, StandardObservationScaler

PENALTY = {"conservative_weight": 1.0, "alpha_learning_rate": 0.0}
CONTINUOUS = {
    "cql": (algos.CQLConfig, PENALTY),
    "calql": (algos.CalQLConfig, PENALTY),
    "iql": (algos.IQLConfig, {}),
    "awac": (algos.AWACConfig, {}),
    "td3_bc": (algos.TD3PlusBCConfig, {}),
    "rebrac": (algos.ReBRACConfig, {}),
    "bc": (algos.BCConfig, {}),
}
DISCRETE = {
    "cql": (algos.DiscreteCQLConfig, {}),
    "sac": (algos.DiscreteSACConfig, {}),
    "bc": (algos.DiscreteBCConfig, {}),
}


def read(path):
    with h5py.File(path) as file:
        columns = [file[name][()] for name in ("observations", "actions", "rewards")]
        ends = file["episode_terminals"][()] > 0
        terminals = (file["terminals"][()] > 0) & ends
    return d3rlpy.dataset.MDPDataset(*columns, terminals, ends & ~terminals)


def mean_return(algorithm, env):
    total = 0.0
    for seed in range(20):
        (observation, _), ends = env.reset(seed=seed), ()
        while not any(ends):
            action = algorithm.predict(observation[np.newaxis])[0]
            observation, reward, *ends, _ = env.step(action)
            total += float(reward)
    return total / 20


def main(agent, path, env_id, updates, seed):
    d3rlpy.seed(int(seed))
    env = gymnasium.make(env_id)
    config, options = (CONTINUOUS if env.action_space.shape else DISCRETE)[agent]
    if env.action_space.shape:
        bounds = env.action_space.low, env.action_space.high
        options = options | {"action_scaler": MinMaxActionScaler(*bounds)}
    scaler = StandardObservationScaler()
    algorithm = config(batch_size=256, observation_scaler=scaler, **options).create("cpu:0")
    silent = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algorithm.fit(read(path), int(updates), int(updates), **silent)
    print(mean_return(algorithm, env))


if __name__ == "__main__":
    main(*sys.argv[1:])
