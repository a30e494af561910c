import os
import time

import numpy as np
import pytest
from gymnasium import spaces

from rbtool import LazyTensorStorage, RayCollector, RemoteReplayBuffer
from tests.collectors.support import episodes
from tests.helpers import Counter

pytestmark = [pytest.mark.ray, pytest.mark.slow]

LENGTH, TOTAL = 10, 6000


class Serial(Counter):
    """Observes its process and its count of steps, so no two steps are alike."""

    observation_space = spaces.Box(0, 2**31, (2,), np.int64)
    taken = 0

    def reset(self, **_):
        return np.array([os.getpid(), self.taken]), {}

    def step(self, action):
        time.sleep(0.001)
        self.taken += 1
        return self.reset()[0], 1.0, self.taken % LENGTH == 0, False, {}


def serials(steps):
    return [tuple(row) for row in steps["observation"].tolist()]


@pytest.mark.filterwarnings("ignore:Shard 1")
def test_a_run_outlives_a_node_with_a_worker_and_a_shard(two_nodes):
    ray, on = two_nodes.ray, [{"resources": {name: 1}} for name in ("head", "second")]
    node = next(one["NodeID"] for one in ray.nodes() if "second" in one["Resources"])
    affinity = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=True)
    with (
        RemoteReplayBuffer(storage=LazyTensorStorage(), num_shards=2, remote_configs=on) as buffer,
        RayCollector(
            [Serial] * 2, address=two_nodes.address, frames_per_batch=55, total_frames=TOTAL,
            remote_configs=[on[0], {"scheduling_strategy": affinity}], replay_buffer=buffer,
        ) as collector,
    ):  # fmt: skip
        for _ in range(10):
            collector.next()
        before = buffer[:]
        for _ in range(3):  # So that both workers are at work again.
            collector.next()
        two_nodes.kill_second_node()
        list(iter(collector))
        after, lengths = buffer[:], buffer.shard_lengths

    assert (collector.frames, collector.restarts, lengths[1]) == (TOTAL, 1, None)
    assert len(set(serials(after))) == len(after)
    assert len({pid for pid, _ in serials(after)}) == 3
    is_on_head = before["collector", "traj_ids"] % 2 == 0
    assert set(serials(before[is_on_head])) <= set(serials(after))
    assert TOTAL / 2 < len(after) <= TOTAL - (~is_on_head).sum()

    unfinished = []
    for episode in episodes(after):
        pids, counts = episode["observation"].T.tolist()
        assert (len(set(pids)), counts) == (1, list(range(counts[0], counts[-1] + 1)))
        if episode["collector", "traj_ids"][0] % 2 == 0:
            assert counts[0] % LENGTH == 0
            unfinished += [pids[0]] * (len(counts) < LENGTH)
    assert len(unfinished) == len(set(unfinished))  # Only each process's last.
