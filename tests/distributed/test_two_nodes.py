"""The remote buffer and the collector on a real cluster of two nodes."""

import os
import time

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import rbtool
from rbtool import InputError, LazyTensorStorage, RayCollector, RemoteReplayBuffer
from tests.collectors.support import episodes
from tests.helpers import Counter, assert_drawn_as, assert_same, episodes_of, steps_of
from tests.jobs.support import SMALL, metrics

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_shards_serve_other_tasks_save_and_outlive_a_node(two_nodes, tmp_path):
    ray, steps = two_nodes.ray, episodes_of(6, 2)
    with RemoteReplayBuffer(
        num_shards=2,
        address=two_nodes.address,
        remote_configs=[{"resources": {node: 1}} for node in ("second", "head")],
        sampler=rbtool.PrioritizedSampler(alpha=1, beta=1, eps=0),
        batch_size=5000,
        prefetch=1,
        seed=0,
    ) as buffer:
        write = ray.remote(lambda handle, rows: handle.extend(rows))
        index = ray.get(write.remote(buffer, steps))
        buffer.update_priority(index, steps["n"] + 1.0)
        batch = buffer.sample()
        assert_drawn_as(batch["n"], np.arange(1, 9))
        assert batch["priority_weight"].numpy() == approx(1 / (batch["n"].numpy() + 1))
        with pytest.raises(IndexError, match=r"^Row 100 is out of range"):
            buffer[index[0] + 100]
        with pytest.raises(InputError, match="lacks 'n'"):
            buffer.extend(steps.exclude("n"))
        buffer.dumps(tmp_path)
        assert_same(rbtool.ReplayBuffer.load(tmp_path)[:], steps)

        two_nodes.kill_second_node()
        with pytest.warns(UserWarning, match="Shard 0 .* lost") as warned:
            for number in range(8, 100_000):
                buffer.extend(steps_of([2], start=number))
                if buffer.shard_lengths[0] is None:
                    break
            buffer.extend(steps_of([2], start=number + 1))
        assert len(warned) == 1
        kept = buffer["n"]
        assert kept[:2].tolist() == [6, 7] and kept[-1] == number + 1
        assert (kept[2:].diff() == 1).all()
        assert torch.isin(buffer.sample(100)["n"], kept).all()

        buffer.loads(tmp_path)
        assert buffer.shard_lengths == [None, 8]
        assert_same(buffer[:], steps)


@pytest.mark.campaign
def test_the_collectors_address_puts_both_on_the_cluster_and_the_run_resumes(two_nodes, cli):
    two_nodes.ray.shutdown()
    cli.ok(
        f"train mode=online env=cartpole {SMALL} train.eval_every=0 sampler=prioritized "
        f"collector=ray collector.num_workers=1 collector.address={two_nodes.address} "
        "collector.init_random_frames=100 collector.total_frames=300 buffer.num_shards=2 out=r"
    )
    assert two_nodes.ray.get_runtime_context().gcs_address == two_nodes.address
    first = rbtool.load_dataset("r/replay")[:]
    cli.ok(
        "train --resume r --trust collector=single collector.total_frames=400 buffer.num_shards=1"
    )
    assert (len(first), metrics("r")[-1]["frames"]) == (300, "400")
    assert_same(rbtool.load_dataset("r/replay")[:300], first)
    assert cli.json("inspect-buffer r/replay --strict")["steps"] == 400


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


@pytest.mark.campaign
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
