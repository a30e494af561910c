import torch

from tests.collectors.support import collect


def test_a_large_batch_draws_ahead_the_same_actions_as_a_small_one():
    def actions(count, steps_per_batch):
        steps = collect("Pendulum-v1", count * 300, batch=count * steps_per_batch, num_envs=count)
        return steps["action"].reshape(300, count)

    assert torch.equal(actions(16, 7)[:, :2], actions(2, 300))
