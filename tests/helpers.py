"""Data, environments and runners that several test files use."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

from rbtool.analysis.regression import predict_linearly
from rbtool.cli.main import run

ROOT = Path(__file__).parent.parent
TAXI = "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3"
QUICK_TRAINING = "agent.hidden_sizes=[8] train.batch_size=16 train.eval_episodes=1 train.steps=3"


class Counter(gymnasium.Env):
    """An environment that observes its step number, pays 1 a step, and can fail on request."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, reuse_array=False, fail_at=None, interrupt_at=None, exit_at=None):
        self.length, self.reuse_array = length, reuse_array
        self.fail_at, self.interrupt_at = fail_at, interrupt_at
        self.exit_at = exit_at
        self.count = np.zeros(1, np.float32)
        self.steps_taken = 0
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self._observe(), {}

    def step(self, action):
        if self.steps_taken == self.fail_at:
            raise RuntimeError("the motor is on fire")
        if self.steps_taken == self.interrupt_at:
            raise KeyboardInterrupt
        if self.steps_taken == self.exit_at:
            print("Goodbye")
            sys.exit(0)
        self.steps_taken += 1
        self.count += 1
        return self._observe(), 1.0, bool(self.count[0] == self.length), False, {}

    def close(self):
        self.closed = True

    def _observe(self):
        return self.count if self.reuse_array else self.count.copy()


if "Counter-v0" not in gymnasium.registry:
    gymnasium.register("Counter-v0", Counter, disable_env_checker=True)


def numbered(start, stop):
    """Return rows in which every field holds the row's number."""
    number = torch.arange(start, stop)
    fields = {"n": number, "next": {"x": number[:, None].expand(-1, 2).float()}}
    return TensorDict(fields, [stop - start])


def assert_same(first, second):
    assert set(first.keys(True, True)) == set(second.keys(True, True))
    assert first.batch_size == second.batch_size
    for key in first.keys(True, True):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            if array is not None:
                file[name] = array
    return path


def write_d3rlpy_v1(path, **changes):
    """Write two episodes of three CartPole-shaped steps: one terminated, one truncated."""
    arrays = {
        "observations": np.arange(24, dtype=np.float32).reshape(6, 4) / 100,
        "actions": np.array([0, 1, 0, 1, 0, 1], np.int32),
        "rewards": np.arange(1, 7, dtype=np.float32),
        "terminals": np.array([0, 0, 1, 0, 0, 0], np.float32),
        "episode_terminals": np.array([0, 0, 1, 0, 0, 1], np.float32),
        "discrete_action": True,
        "version": "1.0",
    }
    return write_hdf5(path, **arrays | changes)


def faults(report):
    """Return an inspection's problems, without those that are only information."""
    return [problem for problem in report["problems"] if problem["severity"] != "info"]


def hasty_judging_settings():
    return {
        "rbtool.evaluation.judge.model_based.STAGES": (9, 10),
        "rbtool.evaluation.judge.fitted_q.round_length": lambda gamma: 5,
        "rbtool.evaluation.judge.fitted_q.MOST_ROUNDS": 1,
        "rbtool.evaluation.judge.effects.predict": predict_linearly,
        "rbtool.models.bootstrap._POOL_ROWS": 1 << 14,
    }


def child_environment():
    """Return environment variables with which another Python can import these helpers."""
    return {**os.environ, "PYTHONPATH": str(ROOT)}


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=child_environment())
    assert done.returncode == 0, done.stderr
    return done.stdout


@dataclass
class Outcome:
    code: int
    out: str
    err: str


class Cli:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, line):
        self.capsys.readouterr()
        return Outcome(run(shlex.split(line)), *self.capsys.readouterr())

    def ok(self, line):
        outcome = self.run(line)
        assert outcome.code == 0, outcome.err
        return outcome

    def json(self, line):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads(self.ok(f"{line} --json").out, parse_constant=refuse)

    def refused(self, line):
        """Return the one line that bad input gets, and assert that it left no file behind."""
        before = sorted(Path.cwd().rglob("*"))
        outcome = self.run(line)
        assert (outcome.code, outcome.out) == (2, ""), outcome
        assert outcome.err.count("\n") == 1, outcome.err
        assert sorted(Path.cwd().rglob("*")) == before
        return outcome.err


def steps_of(ids, ends=(), terminals=(), start=0):
    """Return numbered steps with these episode ids. `ends` and `terminals` are row positions."""
    count = len(ids)
    number = torch.arange(start, start + count)
    terminated = torch.isin(torch.arange(count), torch.tensor(terminals, dtype=torch.long))[:, None]
    truncated = torch.isin(torch.arange(count), torch.tensor(ends, dtype=torch.long))[:, None]
    return TensorDict(
        {
            "observation": number[:, None].float(),
            "n": number,
            "next": {
                "observation": number[:, None] + 0.5,
                "reward": torch.ones(count, 1),
                "terminated": terminated,
                "truncated": truncated,
                "done": terminated | truncated,
            },
            "collector": {"traj_ids": torch.as_tensor(ids)},
        },
        [count],
    )


def episodes_of(*lengths, start=0):
    """Return whole episodes, one after another, each truncated at its last step."""
    ids = np.repeat(np.arange(len(lengths)) + start, lengths)
    return steps_of(ids, ends=(np.cumsum(lengths) - 1).tolist(), start=start)


def assert_drawn_as(draws, probabilities):
    """Make a chi-square test, which a correct sampler fails about once in a million seeds."""
    expected = np.asarray(probabilities) / np.sum(probabilities) * len(draws)
    counts = np.bincount(np.asarray(draws), minlength=len(expected))
    possible = expected > 0
    assert not counts[~possible].any()
    statistic = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    freedom = possible.sum() - 1
    # Wilson and Hilferty's quantile, at 4.75 standard deviations.
    assert statistic < freedom * (1 - 2 / (9 * freedom) + 4.75 * (2 / (9 * freedom)) ** 0.5) ** 3
