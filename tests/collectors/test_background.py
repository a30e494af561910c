import pytest

from rbtool import (
    Collector,
    InputError,
)
from tests.collectors.support import (
    Constant,
    assert_counts_up,
    tensor_buffer,
    wait_until,
)
from tests.helpers import Counter


def test_the_background_keeps_within_its_lead():
    buffer, policy = tensor_buffer(batch_size=1), Constant(0)
    options = {"frames_per_batch": 10, "total_frames": 55, "replay_buffer": buffer}
    with Collector(Counter, policy, **options) as collector:
        collector.start(max_lead=20, frames_per_sample=10)
        wait_until(lambda: len(buffer) == 20)
        assert not collector.wait(0.05)
        assert len(buffer) == 20
        policy.action.data.fill_(1)
        buffer.sample()
        wait_until(lambda: len(buffer) == 30)
        collector.update_policy_weights_()
        for _ in range(3):
            buffer.sample()
        assert collector.wait(60)
    assert buffer["action"].tolist() == [0] * 30 + [1] * 25
    assert_counts_up(buffer[:])


def test_an_error_in_the_background_reaches_the_caller():
    buffer = tensor_buffer()
    collector = Collector(Counter(fail_at=50), frames_per_batch=40, replay_buffer=buffer)
    collector.start()
    with pytest.raises(RuntimeError, match="on fire"):
        collector.wait()
    assert len(buffer) == 50


def test_shutdown_ends_an_endless_background():
    buffer, env = tensor_buffer(), Counter()
    with Collector(env, frames_per_batch=100, replay_buffer=buffer) as collector:
        collector.start()
        wait_until(lambda: len(buffer))
        assert collector.state_dict()["frames"] >= 100
    assert (collector.wait(0), env.closed, len(buffer)) == (True, True, env.steps_taken)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_lead": 9}, "at least 10"), ({"max_lead": 10, "frames_per_sample": 0}, "above 0")],
)
def test_a_lead_that_would_stall_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Collector(Counter, frames_per_batch=10, replay_buffer=tensor_buffer()).start(**options)
