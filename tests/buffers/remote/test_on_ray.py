"""The remote buffer on a real cluster of two nodes."""

import numpy as np
import pytest
import torch
from pytest import approx

import rbtool
from rbtool import InputError, RemoteReplayBuffer
from tests.helpers import assert_drawn_as, assert_same, episodes_of, steps_of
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
