import signal
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from rbtool import Collector, InputError
from rbtool.transforms import StepCounter
from tests.collectors.support import (
    FailsOnce,
    assert_counts_up,
    collect,
    tensor_buffer,
    vector,
    wait_until,
)
from tests.helpers import Counter


class ResetsOnce(Counter):
    def reset(self, **arguments):
        if self.steps_taken:
            raise RuntimeError("the door is stuck")
        return super().reset(**arguments)


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("transform", [None, StepCounter(), StepCounter(max_steps=1)])
@pytest.mark.parametrize("kind", ["one", "several", "vector"])
def test_the_last_step_outlives_a_failed_reset(kind, transform, length):
    env = partial(ResetsOnce, length, reuse_array=True)
    source = vector(AutoresetMode.DISABLED, env) if kind == "vector" else env
    buffer, options = tensor_buffer(), {"num_envs": 1 + (kind == "several"), "transform": transform}
    with pytest.raises(RuntimeError, match="stuck"):
        Collector(source, frames_per_batch=10, replay_buffer=buffer, **options).next()
    ends = buffer["next", "observation"][buffer["next", "done"]].tolist()
    assert ends == [getattr(transform, "max_steps", None) or length] * (1 + (kind != "one"))


@pytest.mark.parametrize("failing", ["postproc", "write"])
def test_a_lost_batch_leaves_no_hole_in_an_episode(failing):
    buffer = tensor_buffer(write_transform=FailsOnce() if failing == "write" else None)
    postproc = FailsOnce() if failing == "postproc" else None
    collector = Collector(Counter, frames_per_batch=1, replay_buffer=buffer, postproc=postproc)
    collector.next()
    with pytest.raises(ValueError, match="once"):
        collector.next()
    collector.next()
    assert buffer["collector", "traj_ids"].tolist() == [0, 1]
    assert_counts_up(buffer[:])


def test_a_batch_lost_to_an_interrupt_leaves_no_hole_in_an_episode():
    def interrupt(batch):
        if batch["observation"].item() == 1:
            signal.raise_signal(signal.SIGINT)

    collector = Collector(Counter, frames_per_batch=1, postproc=interrupt)
    first = collector.next()
    with pytest.raises(KeyboardInterrupt):
        collector.next()
    assert_counts_up(torch.cat([first, collector.next()]))


def test_a_shutdown_that_times_out_leaves_the_step_and_the_buffer_alone():
    stepping, go_on = threading.Event(), threading.Event()

    class Blocked(Counter):
        def step(self, action):
            stepping.set()
            go_on.wait(60)
            return super().step(action)

    buffer, env = tensor_buffer(), Blocked()
    collector = Collector(env, frames_per_batch=5, replay_buffer=buffer)
    collector.start()
    stepping.wait(60)
    collector.async_shutdown(0.05)
    assert not env.closed
    go_on.set()
    wait_until(lambda: env.closed)
    assert (collector.wait(60), len(buffer), collector.frames) == (True, 0, 0)


def test_a_postproc_can_call_the_collector_while_another_thread_waits():
    def postproc(batch):
        waiter.start()
        waiter.join(0.1)
        collector.state_dict()

    options = {"frames_per_batch": 5, "total_frames": 5, "replay_buffer": tensor_buffer()}
    collector = Collector(Counter, postproc=postproc, **options)
    waiter = threading.Thread(target=collector.reset, daemon=True)
    collector.start()
    assert collector.wait(10)


class Giving(gymnasium.Env):
    observation_space = action_space = spaces.Box(0, 255, (1,), np.uint8)

    def __init__(self, *step):
        self.outcome = step

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return self.outcome


@pytest.mark.parametrize("options", [{}, {"num_envs": 2}, {"use_buffers": False}])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        ((np.array([300.7]), 0.0, False, False, {}), "cannot hold"),
        ((np.ones(1), None, False, False, {}), "reward None"),
        ((np.ones(1), np.ones(2), False, False, {}), "one number"),
        ((np.ones(1), 0.0, False, {}), "old Gym"),
    ],
)
def test_a_step_that_cannot_be_stored_is_refused(step, message, options):
    with pytest.raises(InputError, match=message):
        collect(Giving(*step), 2, **options)


def test_other_types_that_hold_the_same_values_are_taken():
    after = collect(Giving(np.array([200.0]), np.array([2]), False, False, {}), 1)["next"]
    assert (after["observation"].item(), after["reward"].item()) == (200, 2)


def test_an_action_that_would_be_stored_wrongly_is_refused():
    with pytest.raises(InputError, match="holds NaN"):
        collect("Pendulum-v1", 1, lambda _: torch.tensor([torch.nan]))
    with pytest.raises(InputError, match="in its range"):
        collect(Giving(), 1, lambda _: torch.tensor([300]))
