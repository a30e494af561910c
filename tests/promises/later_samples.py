"""Tiny saves of the kinds that release 0.1.0 lacked. `samples` writes them with its own.

What is defined here is never changed, since a sample is resumed with it.
"""

import csv
import json
from datetime import datetime, timedelta
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import rbtool

_PLANT_SCHEMA = {
    "observation": ["temp", "mode"],
    "action": {"pump": {"labels": ["idle", "run"]}, "heat": {"low": 0, "high": 9, "max_change": 5}},
    "reward": "-abs(next.temp - 20)",
    "limits": ["temp <= 23"],
    "clock": "hour",
}
_PLANT = {"data": "data/plant.csv", "schema": "data/plant.json"}
_PENDULUM, _CARTPOLE = {"data": "data/pendulum"}, {"data": "data/cartpole"}
_TINY = {"train.batch_size": 4, "train.steps": 4, "env": "none", "device": "cpu"}
_NARROW = {"agent.hidden_sizes": [4]}


class Recurrent(nn.Module):
    memory_size = 2

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(3 + 1, 2), nn.Linear(2, 1)

    def forward(self, observation, memory, last_action):
        memory = self.cell(torch.cat([observation, last_action], dim=1), memory)
        return self.head(memory), memory


class Cloning:
    needs = ()

    def __init__(self, task):
        self.policy = Recurrent()
        self.optimizer = torch.optim.Adam(self.policy.parameters())

    def update(self, batch):
        memory = torch.zeros(len(batch), 2)
        action, _ = self.policy(batch["observation"], memory, memory[:, :1])
        loss = (action - batch["action"]).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.detach()}


def encoder():
    return nn.Sequential(nn.LazyLinear(4), nn.LayerNorm(4), nn.Tanh())


class Walk(gymnasium.Env):
    place = gymnasium.spaces.Box(-50, 50, (1,))
    observation_space = gymnasium.spaces.Dict(achieved_goal=place, desired_goal=place)
    action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.at = np.float32([0])
        return {"achieved_goal": self.at, "desired_goal": np.float32([40])}, {}

    def step(self, action):
        self.at = self.at + 1
        return {"achieved_goal": self.at, "desired_goal": np.float32([40])}, -1.0, False, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


RUNS = {
    "awac": {"agent": "awac", **_PENDULUM, **_NARROW},
    "edac": {"agent": "edac", **_PENDULUM, **_NARROW},
    "sac-discrete": {"agent": "sac", **_CARTPOLE, **_NARROW},
    "cql-plant": {"agent": "cql", "agent.history": 2, **_PLANT, **_NARROW},
    "model_based": {"agent": "model_based", "agent.simulator_updates": 500, **_PLANT, **_NARROW},
    "encoder": {"agent": "td3_bc", "agent.encoder": encoder, **_PENDULUM, **_NARROW},
    "module": {"agent": Cloning, **_PENDULUM},
}
AUTO = {
    "agent": "auto",
    "agent.history": None,
    "agent.effort": 0.01,
    **{f"agent.candidates.{name}": None for name in ("model_based", "rebrac", "cql", "cql_bold")},
    "agent.candidates.td3_bc_bold": None,
    **{f"+agent.candidates.{name}.hidden_sizes": [4] for name in ("clone", "iql")},
    **_PLANT,
}


def episode(run):
    """Return the actions of a run's policy in three steps of one episode, as plain values."""
    policy = rbtool.load_policy(run)
    act, actions = policy.start(), []
    for step in range(3):
        if policy.categories:
            action = act({"ts": f"2025-03-10 0{step}:30", "temp": 19.0 + step, "mode": "night"})
            actions.append([float(np.ravel(action[name])[0]) for name in ("pump", "heat")])
        else:
            action = act(np.linspace(-1, step, *policy.observation_space.shape, dtype=np.float32))
            actions.append(np.ravel(action).tolist())
    return actions


def write():
    """Write these samples beside the collected data, and return each run's `episode`."""
    _write_plant_log()
    goals = rbtool.ReplayBuffer(
        storage=rbtool.LazyTensorStorage(), hindsight=Walk(), hindsight_share=1.0, seed=0
    )
    with rbtool.Collector(Walk, frames_per_batch=4, max_frames_per_traj=2) as collector:
        goals.extend(collector.next())
    goals.dumps("buffers/goals")
    for name, keys in RUNS.items():
        rbtool.train(_TINY | keys, out=f"runs/{name}")
    rbtool.train(AUTO, out="runs/auto")
    return {name: {"episode": episode(f"runs/{name}")} for name in (*RUNS, "auto")}


def _write_plant_log():
    random, temp = np.random.default_rng(0), 20.0
    with Path(_PLANT["data"]).open("w", newline="") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["ts", "temp", "mode", "pump", "heat"])
        for hour in range(600):
            time, heat = datetime(2025, 3, 3) + timedelta(hours=hour), random.uniform(2, 7)
            mode, pump = "day" if 8 <= time.hour < 20 else "night", random.choice(["idle", "run"])
            rows.writerow([time, f"{temp:.2f}", mode, pump, f"{heat:.1f}"])
            temp = 0.5 * temp + heat + 6 - (pump == "run")
    Path(_PLANT["schema"]).write_text(json.dumps(_PLANT_SCHEMA) + "\n")
