"""DQN learns to flip 20 bits to a goal with hindsight replay, and never does without.

    python docs/examples/bit_flipping.py --seed 0
    python docs/examples/bit_flipping.py --seed 0 --no-hindsight

The task is that of Andrychowicz et al. (2017). Among a million patterns, chance almost never meets
the goal, so the rewards that are collected are all the same.
"""

import argparse
import tempfile

import gymnasium
import numpy as np
from gymnasium import spaces

import rbtool


class BitFlipping(gymnasium.Env):
    """Each action flips one bit. An episode has as many steps as there are bits."""

    def __init__(self, bits):
        names = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({name: spaces.Box(0, 1, (bits,)) for name in names})
        self.action_space, self.bits = spaces.Discrete(bits), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits)).astype(np.float32)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] = 1 - self.state[action]
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        is_reached = bool(self.compute_terminated(self.state, self.goal, {}))
        is_late = self.steps == self.bits
        return self.observe(), reward, is_reached, is_late, {"is_success": is_reached}

    def observe(self):
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self.goal}

    # Hindsight replay calls these two with batches of goals.

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


def success_rate(seed, hindsight=True, bits=20, frames=60_000, episodes=200):
    """Train DQN, and return the share of new episodes in which its final policy succeeds."""
    options = {
        "buffer.hindsight": hindsight,
        "agent.hidden_sizes": [256],
        "agent.gamma": 0.8,
        "agent.polyak_rate": 0.02,
        "env.kwargs.bits": bits,
        "env.num_envs": 10,
        "collector.total_frames": frames,
        "train.batch_size": 128,
        "train.eval_every": 0,
    }
    with tempfile.TemporaryDirectory() as folder:
        run = rbtool.train(
            options, mode="online", agent="dqn", env=BitFlipping, seed=seed, out=folder
        )
        return rbtool.evaluate(run, env=lambda: BitFlipping(bits), episodes=episodes)[
            "success_rate"
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hindsight", action=argparse.BooleanOptionalAction, default=True)
    print(f"Success rate: {success_rate(**vars(parser.parse_args())):.1%}")
